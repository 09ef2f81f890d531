"""Reading YAML within limits."""

from collections.abc import Mapping
from typing import Any

import yaml

from lightning_gnn.builder import limits
from lightning_gnn.builder.sources.files import File
from lightning_gnn.errors import InputError, size_text


class _Loader(yaml.SafeLoader):
    """Refuses duplicate keys. YAML keeps the last, which would drop a whole table silently."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    problem = f"duplicate key {key.value!r}"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(location: str) -> Mapping[str, Any]:
    file = File(location)
    try:
        data = file.head(limits.DOCUMENT_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    if len(data) > limits.DOCUMENT_BYTES:
        raise InputError(
            f"{file} is not a spec: it is over {size_text(limits.DOCUMENT_BYTES)}. "
            "Name the YAML file that describes your tables; `lightning-gnn init` drafts one."
        )
    try:
        _check_size(file, data)
        config = yaml.load(data, _Loader)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise InputError(f"{file} is not a YAML spec: {error}") from None
    if not isinstance(config, Mapping):
        raise InputError(f"{file} is not a spec. Write a YAML file with `nodes` and `edges`.")
    return config


def _check_size(file: File, data: bytes) -> None:
    """Check the limits on the parser's events, before anything is built or an alias is followed."""
    total = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(data, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _ in opened):
                raise InputError(f"{file}: the alias {event.anchor!r} contains itself. Remove it.")
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before + 1
        total += 1
        if len(opened) > limits.DOCUMENT_DEPTH or total > limits.DOCUMENT_VALUES:
            raise InputError(
                f"{file}, line {getattr(event.start_mark, 'line', 0) + 1}: a spec may nest "
                f"{limits.DOCUMENT_DEPTH} deep and hold {limits.DOCUMENT_VALUES:,} values."
            )
