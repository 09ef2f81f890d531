"""Checking the keys that every table of a spec has."""

import math
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from lightning_gnn.builder import limits
from lightning_gnn.builder.sources.resolver import FileResolver
from lightning_gnn.builder.spec.fields import FORMATS, Recipe
from lightning_gnn.errors import InputError, check_choice, check_int, check_keys
from lightning_gnn.graph.schema import LABEL_KINDS
from lightning_gnn.graph.splits import SplitRule

FILE_KEYS = ("files", "columns", "pattern", "format", "encoding", "delimiter", "decimal")
TABLE_KEYS = (*FILE_KEYS, "features", "label", "split", "time", "dtype")
_CHOICES: dict[str, Any] = {
    "dtype": ("int8", "bfloat16", "float16", "float32", "float64"),
    "format": tuple(FORMATS),
    "delimiter": (",", ";", "\t", "|", " ", ":"),
    "decimal": (".", ","),
}


def table_keys(
    plain: Mapping[str, Any], place: str, resolver: FileResolver, others: Iterable[str | None]
) -> dict[str, Any]:
    """The fields of a `TableSpec`. `others` are the columns that the caller's own keys name."""
    for key in filter(plain.__contains__, _CHOICES):
        check_choice(f"{place}.{key}", plain[key], _CHOICES[key])
    table: dict[str, Any] = {key: plain.get(key) for key in _CHOICES}
    table |= _features(plain.get("features") or {}, f"{place}.features")
    table |= _label(plain.get("label"), f"{place}.label") | _time(plain, place)
    table |= {
        "place": place,
        "columns": _names(f"{place}.columns", plain["columns"]) if "columns" in plain else (),
        "split": _split(plain, f"{place}.split"),
        "weight": optional_name(plain, "weight", place),
        "encoding": _encoding(plain, place),
    }
    used = [*others, *table["label"], table["split"], table["time"], table["weight"]]
    used += [column for columns in table["features"].values() for column in columns]
    inputs = {column for columns in table["features"].values() for column in columns}
    for column in inputs.intersection(table["label"]):
        warnings.warn(
            f"{place}: the label {column!r} is a feature too, which gives it away.", stacklevel=2
        )
    names = list(dict.fromkeys(name for name in used if isinstance(name, str)))
    arrays = {n: resolver.array(place, n) for n in names if n.lower().endswith(".npy")}
    table["arrays"] = {name: file for name, file in arrays.items() if file}
    if plain.get("files") is not None or not (arrays or "count" in plain):
        if "count" in plain:
            raise InputError(f"{place} has both `files` and `count`. Remove `count`.")
        return table | {"files": _files(plain, place, resolver)}
    for name in (name for name in names if name not in table["arrays"]):
        raise InputError(
            f"{place}: {name!r} is no .npy file in {resolver.base}, and there are no `files` that "
            "could have such a column. Mend the path, or add `files`."
        )
    count = check_int(f"{place}.count", plain["count"], 0) if "count" in plain else None
    if count and count > limits.NODES:
        raise InputError(f"{place}.count is {count:,}, over the limit of {limits.NODES:,}.")
    return table | {"files": (), "count": count}


def _files(plain: Mapping[str, Any], place: str, resolver: FileResolver) -> Any:
    given = plain.get("files")
    given = given if isinstance(given, list | tuple) else [given]
    patterns = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in given]
    if only := optional_name(plain, "pattern", place):
        try:
            re.compile(only)
        except re.error as error:
            raise InputError(
                f"{place}.pattern: {only!r} is no regular expression: {error}"
            ) from None
    return resolver.files(f"{place}.files", _names(f"{place}.files", patterns), only)


def _features(plain: Any, place: str) -> dict[str, Any]:
    features, recipes = {}, {}
    for name, entries in (plain if isinstance(plain, Mapping) else {"x": plain}).items():
        columns: list[str] = []
        own: dict[str, Recipe] = {}
        for entry in entries if isinstance(entries, list | tuple) and entries else [entries]:
            if not isinstance(entry, Mapping):
                columns.append(as_name(place, entry))
                continue
            columns += (named := _names(f"{place}.column", entry.get("column")))
            own |= dict.fromkeys(named, _recipe(entry, f"{place} of {named[0]!r}"))
        for column in (column for column in own if columns.count(column) > 1):
            raise InputError(f"{place} has {column!r} twice. Keep one, or make a second feature.")
        features[as_name(place, name)] = tuple(columns)
        if own := {column: recipe for column, recipe in own.items() if recipe != Recipe()}:
            recipes[name] = own
    return {"features": features, "recipes": recipes}


def _recipe(entry: Mapping[str, Any], place: str) -> Recipe:
    check_keys(place, entry, ("column", "categorical", "standardize", "fill"))
    for key in ("categorical", "standardize"):
        check_choice(f"{place}: {key}", entry.get(key, False), (True, False))
    recipe = Recipe(
        bool(entry.get("categorical")), bool(entry.get("standardize")), entry.get("fill")
    )
    if recipe.categorical and recipe.standardize:
        raise InputError(f"{place} is both categorical and standardised. Keep one.")
    if recipe.categorical:
        valid = recipe.fill != "" and type(recipe.fill) in (str, int, type(None))
    else:
        number = type(recipe.fill) in (int, float) and abs(recipe.fill) < math.inf
        valid = number or recipe.fill in (None, "mean")
    if not valid:
        due = "the name of a category" if recipe.categorical else "mean, or a number"
        raise InputError(f"{place}: fill must be {due}, not {recipe.fill!r}.")
    return recipe


def _label(plain: Any, place: str) -> dict[str, Any]:
    if not isinstance(plain, Mapping):
        return {"label": () if plain is None else _names(place, plain)}
    check_keys(place, plain, ("column", "kind"))
    columns = _names(f"{place}.column", plain.get("column"))
    check_choice(f"{place}.kind", plain.get("kind"), LABEL_KINDS)
    return {"label": columns, "label_kind": plain["kind"]}


def _time(table: Mapping[str, Any], place: str) -> dict[str, Any]:
    if not isinstance(plain := table.get("time"), Mapping):
        return {"time": optional_name(table, "time", place)}
    check_keys(f"{place}.time", plain, ("column", "format"))
    column = as_name(f"{place}.time.column", plain.get("column"))
    return {"time": column, "time_format": optional_name(plain, "format", f"{place}.time")}


def _split(table: Mapping[str, Any], place: str) -> str | SplitRule | None:
    plain = table.get("split")
    if not isinstance(plain, Mapping):
        return None if plain is None else as_name(place, plain)
    rule = SplitRule.parse(place, plain)
    if rule.by == "time" and table.get("time") is None:
        raise InputError(f"{place} is by time. Name the table's `time` column too.")
    return rule


def _encoding(plain: Mapping[str, Any], place: str) -> str | None:
    if name := optional_name(plain, "encoding", place):
        try:
            "a".encode(name)
        except (LookupError, ValueError):
            raise InputError(f"{place}.encoding: {name!r} is unknown. Try latin-1.") from None
    return name


def optional_name(plain: Mapping[str, Any], key: str, place: str) -> str | None:
    return None if plain.get(key) is None else as_name(f"{place}.{key}", plain[key])


def _names(place: str, value: Any) -> tuple[str, ...]:
    values = value if isinstance(value, list | tuple) and value else [value]
    return tuple(as_name(place, item) for item in values)


def as_name(place: str, value: Any) -> str:
    if value is None:
        raise InputError(f"{place} is missing. Add it.")
    if not isinstance(value, str) or not value or "\0" in value:
        raise InputError(f"{place} must be a name, not {value!r:.80}. Quote it if it is one.")
    return value
