"""The options of samplers with fan-outs: for each hop, one number or a dict by relation."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning_gnn.errors import InputError, check_choice, check_int
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation, Schema

Fanouts = Iterable[int | Mapping[Any, int]]
HopFanouts = int | dict[Any, int]
_OTHERS = "*"
_MAX_FANOUT = 2**31 - 1


def parse_fanouts(fanouts: Fanouts) -> list[HopFanouts]:
    if not isinstance(fanouts, Iterable) or isinstance(fanouts, str | Mapping):
        raise InputError(
            f"fanouts must be a list with one entry per hop, such as [15, 10], not {fanouts!r}."
        )
    return [_parse_entry(f"fanouts[{hop}]", entry) for hop, entry in enumerate(fanouts)]


def check_draw_options(replace: bool, weighted: bool, temporal: str | None) -> None:
    check_choice("replace", replace, (True, False))
    check_choice("weighted", weighted, (True, False))
    check_choice("temporal", temporal, (None, "uniform", "latest"))
    if temporal == "latest" and (replace or weighted):
        raise InputError('temporal="latest" draws nothing. Leave out `replace` and `weighted`.')


def check_fanouts(fanouts: list[HopFanouts], weighted: bool, graph: Graph) -> None:
    """Raise unless every relation has a fan-out, and there are weights if they are asked for."""
    for hop, entry in enumerate(fanouts):
        if isinstance(entry, int):
            continue
        named = _named(entry, graph.schema)
        missing = [relation for relation in graph.schema.relations if relation not in named]
        if missing and _OTHERS not in entry:
            raise InputError(
                f"fanouts[{hop}] leaves out {len(missing)} relation(s), for example {missing[0]}. "
                f'Give each a fan-out (0 skips it), or add "{_OTHERS}" for all others.'
            )
    if weighted:
        weights = [store.weights for store in graph.flow.edge_stores.values()]
        if all(each is None for each in weights):
            raise InputError(
                "Weighted sampling needs edge weights. Set `weight` in the spec, or give "
                "`edge_weight=` to `from_tensors`."
            )


def fanout_of(entry: HopFanouts, relation: Relation, schema: Schema) -> int:
    """One hop's fan-out for a relation as messages flow. `check_fanouts` must have passed."""
    if isinstance(entry, int):
        return entry
    # Only keys with this relation's name can mean it, which spares resolving all the others.
    same_name = {key: n for key, n in entry.items() if _name_of(key) == relation[1]}
    named = _named(same_name, schema)
    return named[relation] if relation in named else entry[_OTHERS]


def by_relation(entry: HopFanouts, schema: Schema) -> int | dict[Relation, int]:
    """One hop's fan-outs, as `context.all_neighbors` takes them."""
    if isinstance(entry, int):
        return entry
    return dict.fromkeys(schema.relations, entry.get(_OTHERS, 0)) | _named(entry, schema)


def _named(entry: dict[Any, int], schema: Schema) -> dict[Relation, int]:
    return {
        schema.flowing(schema.relation(key)): fanout
        for key, fanout in entry.items()
        if key != _OTHERS
    }


def _name_of(key: Any) -> str:
    return key[1] if isinstance(key, tuple) else key


def _parse_entry(option: str, entry: Any) -> HopFanouts:
    if not isinstance(entry, Mapping):
        return _parse_fanout(option, entry)
    keys = sorted(entry, key=str)
    return {key: _parse_fanout(f"{option}[{key!r}]", entry[key]) for key in keys}


def _parse_fanout(option: str, fanout: Any) -> int:
    return min(check_int(option, fanout, -1), _MAX_FANOUT)
