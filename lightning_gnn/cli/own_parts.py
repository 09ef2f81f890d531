"""The user's own classes and functions, which a configuration names by `_target_`.

Only the command names code to import. A checkpoint holds such a name as a note, under another key,
so that an error can say what to name again.
"""

import inspect
import logging
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from lightning_gnn.errors import InputError

log = logging.getLogger(__name__)

TARGET = "_target_"
_NOTE = "_trained_with_"
_DOTTED_NAME = re.compile(r"\w+(\.\w+)+")


def names_code(value: Any) -> bool:
    """Whether making it would import something."""
    if isinstance(value, dict):
        return TARGET in value or any(names_code(item) for item in value.values())
    return isinstance(value, list | tuple) and any(names_code(item) for item in value)


def allow_local_imports() -> None:
    """Let `mine.Net` mean ./mine.py, as under `python -m`. Installed packages come first."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def locate(place: str, node: dict[str, Any]) -> Callable[..., Any]:
    """The class or function that `node` names."""
    name = node[TARGET]
    if not isinstance(name, str) or not _DOTTED_NAME.fullmatch(name) or name.endswith(".py"):
        raise InputError(
            f"{place}.{TARGET}: {name!r} is not a dotted name. For the class Net in mine.py, "
            "write mine.Net."
        )
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"{place}.{TARGET}: cannot import {name}: {error}. Its file must be in the working "
            "directory or on PYTHONPATH."
        ) from None
    if not callable(found):
        raise InputError(f"{place}.{TARGET}: {name} is not a class or a function.")
    return found


def as_factory(place: str, node: dict[str, Any]) -> Callable[..., Any]:
    """What `node` names, with its other keys as keyword arguments, and not yet called."""
    locate(place, node)
    try:
        return instantiate(node, _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise InputError(f"{place}: {error}") from None


def construct(place: str, node: dict[str, Any], *arguments: Any) -> Any:
    """Call what `node` names, with `arguments` and the node's other keys."""
    factory = as_factory(place, node)
    if node.get("_partial_"):
        return factory
    try:
        inspect.signature(factory).bind(*arguments)
    except (TypeError, ValueError) as error:
        keys = [key for key in node if key != TARGET]
        given = f"the schema and the keys {keys}" if arguments else f"the keys {keys}"
        raise InputError(
            f"{place}: {node[TARGET]} cannot be called with {given}: {error.__cause__ or error}. "
            f"It takes {list(inspect.signature(locate(place, node)).parameters)}. Give each as "
            f"+{place}.KEY=VALUE, and no others."
        ) from None
    return factory(*arguments)


def construct_nested(place: str, value: Any) -> Any:
    """`value`, with an object in place of each `_target_` inside it."""
    if not names_code(value):
        return value
    if isinstance(value, list):
        return [construct_nested(place, item) for item in value]
    if TARGET in value:
        return construct(place, value)
    return {key: construct_nested(f"{place}.{key}", item) for key, item in value.items()}


def make_transforms(place: str, value: Any) -> list[Callable[..., Any]]:
    """A class is made with the other keys. A function is the transform, and gets them each time."""
    if value is None:
        return []
    transforms = []
    for node in value if isinstance(value, list) else [value]:
        if not isinstance(node, dict) or TARGET not in node:
            raise InputError(
                f"{place} cannot be {node!r}. Write +{place}.{TARGET}=mine.transform, or a list "
                f"such as '{place}=[{{{TARGET}:mine.first}},{{{TARGET}:mine.second}}]'."
            )
        is_class = inspect.isclass(locate(place, node))
        transforms.append(construct(place, node) if is_class else as_factory(place, node))
    return transforms


def with_notes(value: Any) -> Any:
    """What a checkpoint holds of some settings: each `_target_` becomes a note."""
    if isinstance(value, list):
        return [with_notes(item) for item in value]
    if isinstance(value, dict):
        return {_NOTE if key == TARGET else key: with_notes(item) for key, item in value.items()}
    return value


def has_note(value: Any) -> bool:
    """Whether these saved settings had a `_target_`."""
    return bool(_missing_overrides("", value))


def with_saved_arguments(given: Any, saved: Any) -> Any:
    """Where `given` names a class again, add the arguments that a checkpoint has saved for it."""
    if isinstance(given, list):
        return [with_saved_arguments(*pair) for pair in zip(given, _counterparts(given, saved))]
    if isinstance(given, dict) and isinstance(saved, list):
        (saved,) = _counterparts([given], saved)
    if not isinstance(given, dict) or not isinstance(saved, dict):
        return given
    merged = {key: with_saved_arguments(item, saved.get(key)) for key, item in given.items()}
    # The module may have been renamed since. Another class has other arguments.
    if TARGET in given and _class_name(given[TARGET]) == _class_name(saved.get(_NOTE)):
        arguments = {key: item for key, item in saved.items() if key not in (_NOTE, *given)}
        if "${" in repr(arguments):  # which Hydra would evaluate, and could turn into a target
            raise InputError(
                f"The checkpoint's arguments for {given[TARGET]} have an interpolation. Give "
                f"{list(arguments)} again on the command line."
            )
        merged |= arguments
    return merged


def _counterparts(given: list[Any], saved: Any) -> list[Any]:
    """For each transform, the next saved one of its class, or None. One may stand for a list."""
    waiting = [each for each in (saved if isinstance(saved, list) else [saved]) if has_note(each)]
    found = []
    for node in given:
        name = _class_name(_noted_name(node))
        match = next((each for each in waiting if _class_name(_noted_name(each)) == name), None)
        if match is not None:
            waiting.remove(match)
        found.append(match)
    return found


def warn_of_other_arguments(
    values: dict[str, Any], saved: dict[str, Any], overridden: list[str]
) -> None:
    """A file that names a class again also brings arguments, which training may have overridden."""
    for section, node in values.items():
        old = saved.get(section)
        if not isinstance(node, dict) or TARGET not in node or not isinstance(old, dict):
            continue
        if _class_name(node[TARGET]) != _class_name(old.get(_NOTE)):
            continue
        for key, value in node.items():
            path = f"{section}.{key}"
            is_typed = any(each == path or each.startswith(f"{path}.") for each in overridden)
            if key in old and with_notes(value) != old[key] and not is_typed:
                log.warning("%s is %r here, but was %r in training.", path, value, old[key])


def check_named_again(values: dict[str, Any]) -> None:
    """Raise if a checkpoint's note has not been replaced by the command's own `_target_`."""
    overrides = _missing_overrides("", values)
    if overrides:
        raise InputError(
            f"{values['ckpt_path']} was trained with code of your own, and a checkpoint never "
            f"imports code by itself. If that code is yours, name it again: {' '.join(overrides)}"
        )


def _missing_overrides(path: str, value: Any) -> list[str]:
    if isinstance(value, list) and any(_missing_overrides(path, item) for item in value):
        items = ",".join(f"{{{TARGET}:{_noted_name(item)}}}" for item in value)
        return [f"'{path}=[{items}]'"]
    if not isinstance(value, dict):
        return []
    overrides = [f"+{path}.{TARGET}={_noted_name(value)}"] if _NOTE in value else []
    for key, item in value.items():
        key = key if re.fullmatch(r"\w+", str(key)) else "KEY"
        overrides += _missing_overrides(f"{path}.{key}" if path else key, item)
    return overrides


def _noted_name(node: Any) -> str:
    """Only a plain name, as the user may paste it into a shell."""
    name = node.get(_NOTE, node.get(TARGET)) if isinstance(node, dict) else None
    return name if isinstance(name, str) and _DOTTED_NAME.fullmatch(name) else "MODULE.NAME"


def _class_name(dotted_name: Any) -> str:
    return str(dotted_name).rpartition(".")[2]
