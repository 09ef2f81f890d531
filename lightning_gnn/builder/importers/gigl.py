"""A GiGL task config with its preprocessed metadata, as a spec of TFRecord tables."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lightning_gnn.builder.sources.files import File, is_url, join, parent
from lightning_gnn.builder.spec.yaml_loader import read_yaml
from lightning_gnn.errors import InputError, check_choice, check_keys

_PATTERN = r".*\.tfrecords?(\.gz)?$"
_LINKS = "nodeAnchorBasedLinkPredictionTaskMetadata"


class Converted(NamedTuple):
    place: str
    base: str
    spec: dict[str, Any]
    options: dict[str, Any]


def is_task_config(plain: Mapping[str, Any]) -> bool:
    return "graphMetadata" in plain or "graph_metadata" in plain


def looks_like_task_config(path: Path) -> bool:
    return bool(re.search(rb"graph_?[mM]etadata", File(str(path)).head(1 << 20)))


def convert(given: Mapping[str, Any], inference: bool) -> Converted:
    """Translate a GiGL config into a spec and the build's options.

    `given` has the config's location as `gigl`, and may have a `base` and a file `pattern`.
    """
    check_keys("A GiGL source", given, ("gigl", "base", "pattern"))
    location = os.path.expanduser(given["gigl"])
    place = str(File(location))
    try:
        task = _camel(read_yaml(location))
        uri = task["sharedConfig"]["preprocessedMetadataUri"]
        base = str(given.get("base") or _base(location, uri))
        place = f"{place} with {File(join(base, uri))}"
        meta = _camel(read_yaml(join(base, uri)))
        side = "inferencer" if inference else "trainer"
        args = (task.get(f"{side}Config") or {}).get(f"{side}Args") or {}
        spec = _spec(place, task, meta, args, given.get("pattern") or _PATTERN)
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise InputError(f"{place} lacks the entry {error}, or has it in another form.") from None
    ranged = _flag(place, args, "shouldUseRangePartitioning")
    parallel = _flag(place, args, "shouldLoadTensorsInParallel")
    options = {"partitioner": "range" if ranged else "hash", "parallel": parallel}
    return Converted(str(File(location)), base, spec, options)


def _base(location: str, uri: str) -> str:
    """Return the folder that `uri` is relative to.

    That is the config's, unless the file is only in the working directory, which GiGL goes by.
    """
    beside = join(parent(location), uri)
    if is_url(beside) or Path(beside).exists() or not Path(uri).exists():
        return parent(location)
    return os.getcwd()


def _spec(place: str, task: Any, meta: Any, args: Any, pattern: str) -> dict[str, Any]:
    graph = task["graphMetadata"]
    kind = task.get("taskMetadata") or {}
    if "linkBasedTaskMetadata" in kind:
        raise InputError(f"{place}: GiGL builds no dataset for linkBasedTaskMetadata.")
    direction = args.get("sampleEdgeDirection", "in")
    check_choice(f"{place}: sample_edge_direction", direction, ("in", "out"))
    split = {name: _number(place, args, f"num{name.title()}", 0.1) for name in ("val", "test")}
    types = graph.get("condensedNodeTypeMap") or dict(enumerate(graph["nodeTypes"]))
    relations = graph.get("condensedEdgeTypeMap") or dict(enumerate(graph["edgeTypes"]))
    supervised = (kind.get("nodeBasedTaskMetadata") or {}).get("supervisionNodeTypes") or ()
    spec: dict[str, Any] = {"direction": direction, "nodes": {}, "edges": {}}
    for key, name in types.items():
        info = meta["condensedNodeTypeToPreprocessedMetadata"][str(key)]
        entry = _table(place, info, pattern) | {"id": info["nodeIdKey"]}
        if info.get("labelKeys"):
            entry["label"] = info["labelKeys"]
        if "label" in entry or name in supervised:
            entry["split"] = split
        spec["nodes"][name] = entry
    name_counts = Counter(relation["relation"] for relation in relations.values())
    for key, relation in relations.items():
        info = meta["condensedEdgeTypeToPreprocessedMetadata"][str(key)]
        src, name, dst = relation["srcNodeType"], relation["relation"], relation["dstNodeType"]
        entry = _table(place, info["mainEdgeInfo"], pattern)
        entry["src"] = {"type": src, "column": info["srcNodeIdKey"]}
        entry["dst"] = {"type": dst, "column": info["dstNodeIdKey"]}
        for label in ("positive", "negative"):
            table = info.get(f"{label}EdgeInfo")
            if table:
                without_features = {"tfrecordUriPrefix": table["tfrecordUriPrefix"]}
                entry[f"{label}s"] = _table(place, without_features, pattern)
        link_task = kind.get(_LINKS) or {}
        if relation in (link_task.get("supervisionEdgeTypes") or ()):
            entry["anchors"] = {"split": split} | _fraction(place, args, entry)
        unique_name = name if name_counts[name] == 1 else f"{src}_{name}_{dst}"
        spec["edges"][unique_name] = entry
    return spec


def _table(place: str, info: Any, pattern: str) -> dict[str, Any]:
    if info.get("quantizedFeatureMetadata"):
        raise InputError(f"{place} has quantised features. Preprocess it without quantisation.")
    entry = {"files": info["tfrecordUriPrefix"], "pattern": pattern, "format": "tfrecord"}
    if info.get("featureKeys"):
        entry["features"] = info["featureKeys"]
        entry["dtype"] = "float32"  # GiGL casts every feature to it, large integers too
    return entry


def _fraction(place: str, args: Any, entry: dict[str, Any]) -> dict[str, Any]:
    fraction = _number(place, args, "sslPositiveLabelPercentage", None)
    if fraction is None:
        return {}
    if "positives" in entry or "negatives" in entry:
        raise InputError(f"{place} has label edges and ssl_positive_label_percentage. Keep one.")
    return {"fraction": fraction}


def _number(place: str, args: Any, name: str, default: float | None) -> float | None:
    if args.get(name) is None:
        return default
    text = str(args[name]).strip()
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        raise InputError(f"{place}: {name} must be a number, not {args[name]!r}.") from None


def _flag(place: str, args: Any, name: str) -> bool:
    text = str(args.get(name, True)).lower()
    check_choice(f"{place}: {name}", text, ("true", "false"))
    return text == "true"


def _camel(value: Any) -> Any:
    """Convert all keys to camelCase, as protobuf also accepts them in snake_case."""
    if isinstance(value, Mapping):
        return {_camel_case(str(key)): _camel(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_camel(each) for each in value]
    return value


def _camel_case(name: str) -> str:
    return re.sub(r"_(.)", lambda match: match[1].upper(), name)
