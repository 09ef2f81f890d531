"""Options that arrive in a configuration library's own lists and dicts."""

from collections.abc import Mapping
from typing import Any


def plain(value: Any) -> Any:
    """`value` with OmegaConf's containers as lists and dicts, which a checkpoint can hold.

    `hydra.utils.instantiate` passes those. Other sequences stay, as they may be large or lazy.
    """
    is_config = type(value).__module__.startswith("omegaconf.")
    if type(value) is dict or (is_config and isinstance(value, Mapping)):
        return {key: plain(each) for key, each in value.items()}
    if is_config:
        return [plain(each) for each in value]
    return value
