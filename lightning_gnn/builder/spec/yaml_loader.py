"""Reading YAML within limits."""

from collections.abc import Mapping
from typing import Any

import yaml

from lightning_gnn.builder import limits
from lightning_gnn.builder.sources.files import File
from lightning_gnn.errors import InputError, size_text

_MAX_CHARACTERS = 4 * limits.DOCUMENT_BYTES  # with every alias expanded
_MAX_DIGITS = 100
_MAX_DIRECTIVES = 100


class _Loader(yaml.CSafeLoader):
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

    def construct_short_int(self, node: Any) -> int:
        # YAML reads 1:2:3 in base 60, which takes minutes for a long one.
        if len(node.value) > _MAX_DIGITS:
            problem = f"a number of over {_MAX_DIGITS} digits"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_short_int)


def read_yaml(location: str) -> Mapping[str, Any]:
    file = File(location)
    return parse_yaml(file, read_document(file))


def read_document(file: File) -> bytes:
    """Read as much of a file as tells whether it is within the limit of a document."""
    try:
        return file.head(limits.DOCUMENT_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None


def parse_yaml(file: File, data: bytes) -> Mapping[str, Any]:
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
    except (
        yaml.YAMLError,
        ValueError,
        LookupError,
        AttributeError,
        TypeError,
        OverflowError,
    ) as error:
        raise InputError(f"{file} is not a YAML spec: {error!s:.500}") from None
    if not isinstance(config, Mapping):
        raise InputError(f"{file} is not a spec. Write a YAML file with `nodes` and `edges`.")
    return config


def _check_size(file: File, data: bytes) -> None:
    """Check the limits on the parser's events, before anything is built or an alias is followed."""
    if data.count(b"%TAG") > _MAX_DIRECTIVES:  # the parser compares each with all the others
        raise InputError(f"{file} has over {_MAX_DIRECTIVES} %TAG directives. A spec needs none.")
    values = characters = 0  # so far, with the aliases expanded
    sizes: dict[str | None, tuple[int, int]] = {}  # the same two counts, by anchor
    opened: list[tuple[str | None, int, int]] = []  # each anchor, and the counts at its start
    for event in yaml.parse(data, yaml.CSafeLoader):
        if isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = (1, len(event.value))
            values += 1
            characters += len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _, _ in opened):
                raise InputError(f"{file}: the alias {event.anchor!r} contains itself. Remove it.")
            more_values, more_characters = sizes.get(event.anchor, (1, 0))
            values += more_values
            characters += more_characters
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, characters))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = opened.pop()
            sizes[anchor] = (values - values_before, characters - characters_before)
        too_large = values > limits.DOCUMENT_VALUES or characters > _MAX_CHARACTERS
        if too_large or len(opened) > limits.DOCUMENT_DEPTH:
            raise InputError(
                f"{file}, line {getattr(event.start_mark, 'line', 0) + 1}: a spec may nest "
                f"{limits.DOCUMENT_DEPTH} deep and hold {limits.DOCUMENT_VALUES:,} values of "
                f"{_MAX_CHARACTERS:,} characters in all. Name many files by their folder or a glob."
            )
