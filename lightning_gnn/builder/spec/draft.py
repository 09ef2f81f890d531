"""Guessing a spec from a folder of tables, with a comment on each guess."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import yaml

from lightning_gnn.builder.encoders.splits import split_codes
from lightning_gnn.builder.spec.table_samples import Sample, Sampled, sample_tables
from lightning_gnn.builder.tables.chunks import is_list
from lightning_gnn.errors import InputError

_SOURCE = r"(src|source|from|head|start|sender|payer|citing|follower)"
_TARGET = r"(dst|dest\w*|target|to|tail|end|receiver|recipient|payee|cited|followe[de])"
_SAME_KIND = r"(friend|follow|cit[ei]|neighbou?r|parent|child|other|refer|related|peer).*"
_ANY_END = rf"({_SOURCE}|{_TARGET}|[abuv]|column\d|node_?\d)(_?(node)?_?id)?"
_LABELS = r"labels?|y|class|target|topic|is_\w+|\w+_(label|class)"
_TIMES = r"time|timestamp|ts|date|datetime|\w+_(at|time|date)"
_MOST_CATEGORIES = 100
_HEAD = """\
# A draft. Check each guess, above all the label: it is what `lightning-gnn fit` predicts.
"""


def draft_spec(folder: Path) -> str:
    samples = sample_tables(folder)
    keys = {s.name: key for s in samples if not _named_ends(s) and (key := _id_column(s))}
    keys = {
        s.name: keys[s.name] for s in samples if s.name in keys and not _links(s, samples, keys)
    }
    for sample in (s for s in samples if s.name in keys and len(_foreign(s, keys)) > 1):
        own = {sample.name: keys[sample.name]}
        if not any(_foreign(other, own, by_name=True) for other in samples):
            del keys[sample.name]  # it joins two tables, and none refers to it
    edges = [(s, ends) for s in samples if s.name not in keys and (ends := _ends(s, keys))]
    if not edges:
        raise InputError(
            f"{folder} has no table that looks like edges, with two columns of ids. It has "
            f"{[sample.name for sample in samples] or 'no table in a known format'}."
        )
    types = dict(keys)
    edge_lines: list[str] = []
    for sample, ends in edges:
        src = _type_of(ends[0], ends[1], types, keys)
        edge_lines += _edge(sample, ends, (src, _type_of(ends[1], ends[0], types, keys)))
    listed = [sample for sample in samples if sample.name in keys]
    labels = {s.name: found for s in listed if (found := _named(s.columns, _LABELS, keys[s.name]))}
    for sample in listed:
        if not labels and (guess := [c for c in sample.columns if _could_be_label(c)]):
            labels[sample.name] = guess[-1]
    lines = [line for s in listed for line in _node(s, keys[s.name], labels.get(s.name))]
    lines += [
        f"  {_text(n)}: {{}}  # a guess: a type with no table. If it is one above, name that below"
        for n in types
        if n not in keys
    ]
    used = {*keys, *(sample.name for sample, _ in edges)}
    unused = [f"# Not used: {_text(s.files)}" for s in samples if s.name not in used]
    unused += [f"# Not used: {_text(path.name)}" for path in sorted(folder.glob("*.npy"))]
    if held := [s.name for s, _ in edges if re.search(r"(^|_)(test|val|valid|dev)($|_)", s.name)]:
        unused.append(f"# Beware: the edges of {_text(held)} would carry messages. Remove them.")
    return _HEAD + "\n".join([*unused, "nodes:", *lines, "edges:", *edge_lines, ""])


def _named(columns: list[Sampled], pattern: str, *taken: Sampled | None) -> Sampled | None:
    free = (c for c in columns if not any(c is other for other in taken))
    return next((c for c in free if re.fullmatch(pattern, c.name.strip().lower())), None)


def _named_ends(sample: Sample) -> list[Sampled]:
    ids = [column for column in sample.columns if column.could_be_id]
    ends = [_named(ids, rf"{end}([_ ]?(node)?_?id|_\w+)?") for end in (_SOURCE, _TARGET)]
    return [end for end in ends if end] if all(ends) else []


def _foreign(sample: Sample, keys: dict[str, Sampled], by_name: bool = False) -> list[Sampled]:
    """The columns that hold other tables' ids. Integers could by chance, so need a like name."""
    return [
        column
        for column in sample.columns
        if column.could_be_id
        and any(
            column.share_in(key) > 0.9
            and (_resembles(column, name, key) or (column.numbers is None and not by_name))
            for name, key in keys.items()
            if name != sample.name
        )
    ]


def _ends(sample: Sample, keys: dict[str, Sampled]) -> list[Sampled]:
    ids = [column for column in sample.columns if column.could_be_id]
    ids = foreign[:2] if len(foreign := _foreign(sample, keys)) > 1 else ids
    return _named_ends(sample) or (
        ids[-2:] if len(ids) == 3 and _is_row_id(ids[0]) else ids[:2]
    ) * (len(ids) > 1)


def _is_row_id(column: Sampled) -> bool:
    return column.is_unique and bool(_named([column], r"(edge_?)?id"))


def _id_column(sample: Sample) -> Sampled | None:
    unique = [column for column in sample.columns if column.is_unique]
    first = sample.columns[0] if sample.columns[0].is_unique else None
    return (
        _named(unique, r"(node_?)?id")
        or first
        or _named(unique, rf"{re.escape(_stem(sample.name))}(_?id)?")
    )


def _links(sample: Sample, samples: list[Sample], keys: dict[str, Sampled]) -> bool:
    """Whether a table with a unique column is of edges all the same: it refers to another's ids."""
    others = [s for s in samples if s is not sample and s.name in keys]
    key, ids = keys[sample.name], [column for column in sample.columns if column.could_be_id]
    if len(ids) < 2 or _named([key], r"(node_?)?id"):
        return False
    wider = [
        s for s in others if len(s.columns) > len(sample.columns) or _named([keys[s.name]], "id")
    ]
    refers = any(
        key.share_in(keys[s.name]) > 0.9
        and (
            key.numbers is None or _resembles(key, s.name, keys[s.name]) or _named([key], _ANY_END)
        )
        for s in wider
    )
    return refers or (len(samples) == 1 and ids[0].share_in(ids[1]) > 0.2)


def _stem(name: str) -> str:
    return re.sub(r"[_ ]?id$", "", name.strip().lower()).removesuffix("s")


def _resembles(column: Sampled, name: str, key: Sampled) -> bool:
    return any(stem and stem in _stem(column.name) for stem in (_stem(name), _stem(key.name)))


def _type_of(
    end: Sampled, other: Sampled, types: dict[str, Sampled], keys: dict[str, Sampled]
) -> str:
    """Adds a type to `types` if the ids are of none."""
    shares = {name: end.share_in(key) for name, key in types.items()}
    for name, key in types.items():
        if _resembles(end, name, key) and (shares[name] or name not in keys):
            return name
    best = max(shares, key=shares.__getitem__, default="")
    # Small integers are among any type's ids, so a name that says otherwise wins.
    apart = (
        end.numbers is not None and best and _resembles(other, best, types[best]) and best in keys
    )
    if (
        best
        and shares[best] > (0.5 if best in keys else 0.2)
        and not (apart and not _named([end], f"{_ANY_END}|{_SAME_KIND}"))
    ):
        return best
    name = "node" if _named([end], _ANY_END) else _stem(end.name) or "node"
    name += "_" * (name in keys)
    types.setdefault(name, end)
    return name


def _is_split(column: Sampled) -> bool:
    return len(column.distinct) > 0 and not split_codes(column.distinct)[1].any()


def _could_be_label(column: Sampled) -> bool:
    whole = column.numbers is None or (np.nan_to_num(column.numbers) % 1 == 0).all()
    few = 1 < len(column.distinct) <= min(_MOST_CATEGORIES, len(column.values) // 2)
    return bool(few and whole and not _is_split(column))


def _table(sample: Sample) -> Iterator[str]:
    yield f"  {_text(sample.name)}:"
    yield f"    files: {_text(sample.files[0] if len(sample.files) == 1 else sample.files)}"
    if not sample.has_header:
        yield f"    columns: {_text([c.name for c in sample.columns])}  # the file has no header"


def _node(sample: Sample, key: Sampled, label: Sampled | None) -> Iterator[str]:
    yield from _table(sample)
    yield f"    id: {_text(key.name)}"
    split = next((column for column in sample.columns if _is_split(column)), None)
    if label:
        yield f"    label: {_text(label.name)}  # it must not be among the features"
    else:
        yield "    # label: COLUMN  # and then give a split too"
    if split:
        yield f"    split: {_text(split.name)}"
    elif label:
        yield "    split: {val: 0.1, test: 0.1}  # by a hash of the id; or name a column"
    yield from _features(sample, [key, label, split])


def _edge(sample: Sample, ends: list[Sampled], types: tuple[str, str]) -> Iterator[str]:
    yield from _table(sample)
    for key, end, name in zip(("src", "dst"), ends, types):
        yield f"    {key}: {{type: {_text(name)}, column: {_text(end.name)}}}"
    pairs = set(zip(*(end.values.cast(pa.large_string())[:100_000].to_pylist() for end in ends)))
    if types[0] != types[1]:
        yield f"    reverse: {_text(f'rev_{sample.name}')}  # so that both types hear of each other"
    elif 2 * sum(pair[::-1] in pairs for pair in pairs) <= len(pairs):
        yield "    undirected: true  # without it, messages flow only from src to dst"
    roles = {"label": _LABELS, "weight": "weight|w", "time": _TIMES}
    found = {key: _named(sample.columns, pattern, *ends) for key, pattern in roles.items()}
    found["split"] = next((column for column in sample.columns if _is_split(column)), None)
    for key, column in found.items():
        if column:  # a time may be in a spelling that needs saying, and few runs use it
            yield f"    {'# ' * (key == 'time')}{key}: {_text(column.name)}"
    yield from _features(sample, [*ends, *found.values()])


def _features(sample: Sample, taken: list[Sampled | None]) -> Iterator[str]:
    entries, unused = [], []
    for column in (c for c in sample.columns if not any(c is other for other in taken)):
        rules: dict[str, Any] = {}
        if (numbers := column.numbers) is not None and not _named([column], r"(\w+_)?id"):
            wide = not is_list(column.values.type) and np.nanmax(np.abs(numbers)) > 3
            rules = {"standardize": True} if wide else {}
            rules |= {"fill": "mean"} if np.isnan(numbers).any() or column.values.null_count else {}
        elif 1 < len(column.distinct) <= min(_MOST_CATEGORIES, len(column.values) // 2):
            rules = {"categorical": True} | (
                {"fill": "unknown"} if column.values.null_count else {}
            )
        else:
            unused.append(column.name)
            continue
        entries.append(_text({"column": column.name, **rules} if rules else column.name))
    if entries:
        yield "    features:"
        yield from (f"      - {entry}" for entry in entries)
    if unused:
        yield f"    # Not used, as they are neither numbers nor few categories: {_text(unused)}"


def _text(value: Any) -> str:
    """On one line, and read back as it is."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_text(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_text, value)) + "]"
    plain = (
        isinstance(value, str)
        and re.fullmatch(r"[^\W\d][\w.-]*", value)
        and yaml.safe_load(value) == value
    )
    return value if plain else json.dumps(value, ensure_ascii=not str(value).isprintable())
