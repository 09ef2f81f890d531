"""Between what users see, a single value on a homogeneous graph, and dicts by type."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

from torch import Tensor

from lightning_gnn.distributed.exchange import exchange
from lightning_gnn.distributed.routing import ExchangePlan
from lightning_gnn.errors import InputError
from lightning_gnn.features.column import Column
from lightning_gnn.graph.schema import Relation

T = TypeVar("T")
ByType: TypeAlias = T | dict[str, T]
ByRelation: TypeAlias = T | dict[Relation, T]
ByTarget: TypeAlias = T | dict[str, T] | dict[Relation, T]
# A model's rows. What takes them gives its result in the same form.
H = TypeVar("H", bound=Tensor | Column | Mapping[Any, Tensor | Column] | None)


def typed(value: Any, keys: Iterable[Any]) -> dict[Any, Any]:
    """A dict as it is, or a single value under the one key."""
    return value if isinstance(value, dict) else dict.fromkeys(keys, value)


def like(given: Any, by_key: dict[Any, Any]) -> Any:
    """A dict only if the caller gave one."""
    return by_key if isinstance(given, Mapping) else next(iter(by_key.values()))


def head(rows: Tensor | Column, count: int) -> Tensor | Column:
    return rows.head(count) if isinstance(rows, Column) else rows[:count]


def take_rows(
    caller: str, h: Any, counts: Mapping[str, int], plan: ExchangePlan | None
) -> dict[str, Any]:
    """A model's rows as a dict by node type, after the exchange if there is a plan."""
    if plan is None:
        return typed_rows(caller, h, counts)
    owned = {}
    for name, rows in typed_rows(caller, h, plan.owned_counts).items():
        owned[name] = rows.read() if isinstance(rows, Column) else rows
    return exchange(plan, owned)


def typed_rows(caller: str, h: Any, counts: Mapping[str, int]) -> dict[str, Any]:
    """A model's rows as a dict by node type, checked against the expected row counts."""
    if h is None:
        raise InputError(
            f"{caller} got None: the nodes have no feature 'x'. "
            "Give them inputs, such as `NodeEmbedding(schema, size)(batch.input_ids)`."
        )
    if not isinstance(h, Mapping):
        if len(counts) > 1:
            raise InputError(f"{caller} takes a dict by node type, with keys from {list(counts)}.")
        h = dict.fromkeys(counts, h)
    for name, rows in h.items():
        if name not in counts:
            raise InputError(f"{caller} got {name!r}, which is none of the types {list(counts)}.")
        if len(rows) != counts[name]:
            raise InputError(
                f"{caller} got {len(rows)} rows of type {name!r} and expected {counts[name]}. "
                "Run one layer for each of `batch.blocks`, in order, as in "
                "`h = conv(block.inputs(h), block.edge_index)`: "
                "the number of fan-outs must equal the number of layers."
            )
    return dict(h)
