"""Keeping `torch.compile` out of code that reads stores or calls kernels of our own.

It then compiles the arithmetic between those calls, and guards on none of their sizes.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)


def eager(function: F) -> F:
    return torch.compiler.disable(function)


def eager_members(cls: C) -> C:
    """Apply `eager` to a class's properties and public methods."""
    for name, member in list(vars(cls).items()):
        if isinstance(member, property) and member.fget:
            setattr(cls, name, member.getter(eager(member.fget)))
        elif isinstance(member, cached_property):
            member.func = eager(member.func)
        elif callable(member) and not name.startswith("_"):
            setattr(cls, name, eager(member))
    return cls
