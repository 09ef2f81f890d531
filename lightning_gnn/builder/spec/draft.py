"""Guessing a spec from a folder of tables, with a comment on each guess."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from lightning_gnn.builder.encoders.numbers import as_names
from lightning_gnn.builder.encoders.splits import split_codes
from lightning_gnn.builder.spec.column_samples import LABEL_NAMES, ColumnSample
from lightning_gnn.builder.spec.table_samples import TableSample, sample_tables
from lightning_gnn.builder.tables.chunks import is_list
from lightning_gnn.errors import InputError

_SOURCE = r"(src|source|from|head|start|sender|payer|citing|follower)"
_TARGET = r"(dst|dest\w*|target|to|tail|end|receiver|recipient|payee|cited|followe[de])"
_SAME_KIND = r"(friend|follow|cit[ei]|neighbou?r|parent|child|other|refer|related|peer).*"
_ANY_END = rf"({_SOURCE}|{_TARGET}|[abuv]|column\d|node_?\d)(_?(node)?_?id)?"
_TIMES = r"time|timestamp|ts|date|datetime|\w+_(at|time|date)"
_HELD_OUT = r"(^|_)(test|val|valid|dev)($|_)"
_MAX_CATEGORIES = 100
_HEAD = """\
# A draft. Check each guess, above all the label: it is what `lightning-gnn fit` predicts.
"""


def draft_spec(folder: Path) -> str:
    """Return the YAML text of a spec for the tables in `folder`."""
    samples = sample_tables(folder)
    keys = _node_keys(samples)
    node_tables = [sample for sample in samples if sample.name in keys]
    edge_tables = []
    for sample in samples:
        if sample.name not in keys:
            ends = _ends(sample, keys)
            if ends:
                edge_tables.append((sample, ends))
    if not edge_tables:
        names = [sample.name for sample in samples]
        raise InputError(
            f"{folder} has no table that looks like edges, with two columns of ids. It has "
            f"{names or 'no table in a known format'}."
        )

    types = dict(keys)
    edge_lines: list[str] = []
    for sample, ends in edge_tables:
        src_type = _type_of(ends[0], ends[1], types, keys)
        dst_type = _type_of(ends[1], ends[0], types, keys)
        edge_lines += _edge_lines(sample, ends, (src_type, dst_type))

    labels = _labels(node_tables, keys)
    node_lines: list[str] = []
    for sample in node_tables:
        node_lines += _node_lines(sample, keys[sample.name], labels.get(sample.name))
    for name in types:
        if name not in keys:
            comment = "a guess: a type with no table. If it is one above, name that below"
            node_lines.append(f"  {_yaml(name)}: {{}}  # {comment}")

    edge_names = [sample.name for sample, _ in edge_tables]
    used = {*keys, *edge_names}
    notes = [f"# Not used: {_yaml(s.files)}" for s in samples if s.name not in used]
    notes += [f"# Not used: {_yaml(path.name)}" for path in sorted(folder.glob("*.npy"))]
    held_out = [name for name in edge_names if re.search(_HELD_OUT, name)]
    if held_out:
        notes.append(f"# Beware: the edges of {_yaml(held_out)} would carry messages. Remove them.")
    return _HEAD + "\n".join([*notes, "nodes:", *node_lines, "edges:", *edge_lines, ""])


def _node_keys(samples: list[TableSample]) -> dict[str, ColumnSample]:
    """Decide which tables list nodes, and return the id column of each, by the table's name."""
    candidates = {}
    for sample in samples:
        if not _named_ends(sample):
            key = _id_column(sample)
            if key:
                candidates[sample.name] = key
    keys = {}
    for sample in samples:
        if sample.name in candidates and not _lists_edges(sample, samples, candidates):
            keys[sample.name] = candidates[sample.name]
    for sample in samples:
        if sample.name in keys and len(_foreign_keys(sample, keys)) > 1:
            own_key = {sample.name: keys[sample.name]}
            if not any(_foreign_keys(other, own_key, by_name=True) for other in samples):
                del keys[sample.name]  # it joins two tables, and none refers to it
    return keys


def _labels(
    node_tables: list[TableSample], keys: dict[str, ColumnSample]
) -> dict[str, ColumnSample]:
    """Return the columns that are named like labels, by table, or else a single guess."""
    labels = {}
    for sample in node_tables:
        label = _find_column(sample.columns, LABEL_NAMES, keys[sample.name])
        if label:
            labels[sample.name] = label
    if labels:
        return labels
    for sample in node_tables:
        guesses = [column for column in sample.columns if _could_be_label(column)]
        if guesses:
            return {sample.name: guesses[-1]}
    return {}


def _without(
    columns: list[ColumnSample], taken: Sequence[ColumnSample | None]
) -> list[ColumnSample]:
    return [column for column in columns if not any(column is other for other in taken)]


def _find_column(
    columns: list[ColumnSample], pattern: str, *taken: ColumnSample | None
) -> ColumnSample | None:
    """Return the first column whose name matches `pattern`, other than those in `taken`."""
    for column in _without(columns, taken):
        if column.is_named(pattern):
            return column
    return None


def _named_ends(sample: TableSample) -> list[ColumnSample]:
    """Return the columns that are named like a source and a target, if it has both."""
    ids = [column for column in sample.columns if column.could_be_id]
    suffix = r"([_ ]?(node)?_?id|_\w+)?"
    src = _find_column(ids, _SOURCE + suffix)
    dst = _find_column(ids, _TARGET + suffix)
    return [src, dst] if src and dst else []


def _foreign_keys(
    sample: TableSample, keys: dict[str, ColumnSample], by_name: bool = False
) -> list[ColumnSample]:
    """Return the columns that hold other tables' ids.

    Integers could do so by chance, so they also need a similar name. With `by_name`, text does too.
    """

    def refers_to(column: ColumnSample, table: str) -> bool:
        if table == sample.name or column.share_in(keys[table]) <= 0.9:
            return False
        return _resembles(column, table, keys[table]) or (column.numbers is None and not by_name)

    ids = [column for column in sample.columns if column.could_be_id]
    return [column for column in ids if any(refers_to(column, table) for table in keys)]


def _ends(sample: TableSample, keys: dict[str, ColumnSample]) -> list[ColumnSample]:
    """Guess the source and the target column of an edge table. Returns [] if there are none."""
    named = _named_ends(sample)
    if named:
        return named
    foreign = _foreign_keys(sample, keys)
    if len(foreign) > 2 and _is_row_id(foreign[0], sample):
        return foreign[1:3]  # its own row numbers are among another table's ids by chance
    if len(foreign) > 1:
        return foreign[:2]
    ids = [column for column in sample.columns if column.could_be_id]
    if len(ids) < 2:
        return []
    if len(ids) == 3 and _is_row_id(ids[0], sample):
        return ids[1:]
    return ids[:2]


def _is_row_id(column: ColumnSample, sample: TableSample) -> bool:
    own_name = _stem(column.name).replace("_", "") == _stem(sample.name).replace("_", "")
    return column.is_unique and (own_name or column.is_named(r"(edge_?)?id"))


def _id_column(sample: TableSample) -> ColumnSample | None:
    unique = [column for column in sample.columns if column.is_unique]
    named_id = _find_column(unique, r"(node_?)?id")
    if named_id:
        return named_id
    if sample.columns[0].is_unique:
        return sample.columns[0]
    return _find_column(unique, rf"{re.escape(_stem(sample.name))}(_?id)?")


def _lists_edges(
    sample: TableSample, samples: list[TableSample], keys: dict[str, ColumnSample]
) -> bool:
    """Return whether a table lists edges despite its unique column, which holds another's ids."""
    key = keys[sample.name]
    ids = [column for column in sample.columns if column.could_be_id]
    if len(ids) < 2 or key.is_named(r"(node_?)?id"):
        return False
    for other in samples:
        if other is sample or other.name not in keys:
            continue
        other_key = keys[other.name]
        lists_nodes = len(other.columns) > len(sample.columns) or other_key.is_named("id")
        if not lists_nodes or key.share_in(other_key) <= 0.9:
            continue
        if key.numbers is None or _resembles(key, other.name, other_key) or key.is_named(_ANY_END):
            return True
    return len(samples) == 1 and ids[0].share_in(ids[1]) > 0.2


def _stem(name: str) -> str:
    return re.sub(r"[_ ]?id$", "", name.strip().lower()).removesuffix("s")


def _resembles(column: ColumnSample, table: str, key: ColumnSample) -> bool:
    """Return whether a column is named after a table, or after that table's id column."""
    return any(stem and stem in _stem(column.name) for stem in (_stem(table), _stem(key.name)))


def _type_of(
    end: ColumnSample,
    other: ColumnSample,
    types: dict[str, ColumnSample],
    keys: dict[str, ColumnSample],
) -> str:
    """Guess the node type of the column `end`. If no type fits, add a new one to `types`."""
    shares = {name: end.share_in(key) for name, key in types.items()}
    for name, key in types.items():
        if _resembles(end, name, key) and (shares[name] or name not in keys):
            return name
    best = max(shares, key=lambda name: shares[name], default="")
    if best:
        has_table = best in keys
        # Small integers are among any type's ids, so a name that says otherwise wins.
        named_otherwise = (
            has_table
            and end.numbers is not None
            and _resembles(other, best, types[best])
            and not end.is_named(f"{_ANY_END}|{_SAME_KIND}")
        )
        least_share = 0.5 if has_table else 0.2
        if shares[best] > least_share and not named_otherwise:
            return best
    name = _stem(end.name)
    if not name or end.is_named(_ANY_END):
        name = "node"
    if name in keys:
        name += "_"
    types.setdefault(name, end)
    return name


def _is_split(column: ColumnSample) -> bool:
    if not len(column.distinct):
        return False
    _, unknown = split_codes(column.distinct)
    return not unknown.any()


def _split_column(sample: TableSample) -> ColumnSample | None:
    return next((column for column in sample.columns if _is_split(column)), None)


def _has_few_values(column: ColumnSample) -> bool:
    return 1 < len(column.distinct) <= min(_MAX_CATEGORIES, len(column.values) // 2)


def _could_be_label(column: ColumnSample) -> bool:
    discrete = column.numbers is None or (np.nan_to_num(column.numbers) % 1 == 0).all()
    return bool(discrete) and _has_few_values(column) and not _is_split(column)


def _table_lines(sample: TableSample, label: ColumnSample | None) -> Iterator[str]:
    yield f"  {_yaml(sample.name)}:"
    yield f"    files: {_yaml(sample.files[0] if len(sample.files) == 1 else sample.files)}"
    reading = sample.reading
    if reading.columns:
        yield f"    columns: {_yaml(list(reading.columns))}  # the file has no header"
    if sample.needs_encoding:
        yield "    # encoding: windows-1252  # not UTF-8: name the right one, or it will not build"
    if reading.pads_short_rows:
        yield "    short_rows: pad  # some rows end early. Check that the file was not cut off"
    missing = [*reading.missing, *(label.missing_words if label else [])]
    if missing:
        yield f"    missing: {_yaml(missing)}  # read as empty cells"
    if any(column.has_decimal_commas for column in sample.columns):
        yield '    decimal: ","  # a guess: 1,5 is one number, and 1,234 is less than 2'


def _label_entry(label: ColumnSample) -> str:
    if label.separator:
        return _yaml({"column": label.name, "separator": label.separator})
    return _yaml(label.name)


def _node_lines(
    sample: TableSample, key: ColumnSample, label: ColumnSample | None
) -> Iterator[str]:
    yield from _table_lines(sample, label)
    yield f"    id: {_yaml(key.name)}"
    split = _split_column(sample)
    if label:
        yield f"    label: {_label_entry(label)}  # it must not be among the features"
    else:
        yield "    # label: COLUMN  # and then give a split too"
    if split:
        yield f"    split: {_yaml(split.name)}"
    elif label:
        yield "    split: {val: 0.1, test: 0.1}  # by a hash of the id; or name a column"
    yield from _feature_lines(sample, [key, label, split])


def _edge_lines(
    sample: TableSample, ends: list[ColumnSample], types: tuple[str, str]
) -> Iterator[str]:
    label = _find_column(sample.columns, LABEL_NAMES, *ends)
    yield from _table_lines(sample, label)
    for key, end, name in zip(("src", "dst"), ends, types):
        yield f"    {key}: {{type: {_yaml(name)}, column: {_yaml(end.name)}}}"
    if types[0] != types[1]:
        yield f"    reverse: {_yaml(f'rev_{sample.name}')}  # so that both types hear of each other"
    elif not _is_mostly_symmetric(ends):
        yield "    undirected: true  # without it, messages flow only from src to dst"
    if label:
        yield f"    label: {_label_entry(label)}"
    roles = {
        "weight": _find_column(sample.columns, "weight|w", *ends),
        "time": _find_column(sample.columns, _TIMES, *ends),
        "split": _split_column(sample),
    }
    for key, column in roles.items():
        if column:
            # A time is commented out: its format may need stating, and few runs use it.
            prefix = "# " if key == "time" else ""
            yield f"    {prefix}{key}: {_yaml(column.name)}"
    yield from _feature_lines(sample, [*ends, label, *roles.values()])


def _is_mostly_symmetric(ends: list[ColumnSample]) -> bool:
    sources, targets = (as_names(end.values[:100_000]).to_pylist() for end in ends)
    pairs = set(zip(sources, targets))
    mirrored = sum((dst, src) in pairs for src, dst in pairs)
    return 2 * mirrored > len(pairs)


def _feature_lines(sample: TableSample, taken: list[ColumnSample | None]) -> Iterator[str]:
    entries = []
    unused = []
    other_labels = [c for c in _without(sample.columns, taken) if c.is_named(LABEL_NAMES)]
    if other_labels:
        names = _yaml([column.name for column in other_labels])
        yield f"    # Not used, as they are named like labels and may leak the label: {names}"
    for column in _without(sample.columns, [*taken, *other_labels]):
        rules: dict[str, Any] = {}
        numbers = column.numbers
        if numbers is not None and not column.is_named(r"(\w+_)?id"):
            if not is_list(column.values.type) and np.nanmax(np.abs(numbers)) > 3:
                rules["standardize"] = True
            if np.isnan(numbers).any() or column.values.null_count:
                rules["fill"] = "mean"
        elif _has_few_values(column) or 1 < len(column.distinct_items) <= _MAX_CATEGORIES:
            rules["categorical"] = True
            if column.values.null_count:
                rules["fill"] = "unknown"
        else:
            unused.append(column.name)
            continue
        if column.separator:
            rules["separator"] = column.separator
        entries.append(_yaml({"column": column.name, **rules} if rules else column.name))
    if entries:
        yield "    features:"
        for entry in entries:
            yield f"      - {entry}"
    if unused:
        yield f"    # Not used, as they are neither numbers nor few categories: {_yaml(unused)}"


def _yaml(value: Any) -> str:
    """Write a value as one line of YAML, which reads back as the same value."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_yaml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_yaml, value)) + "]"
    is_word = isinstance(value, str) and re.fullmatch(r"[^\W\d][\w.-]*", value)
    if is_word and yaml.safe_load(value) == value:
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
