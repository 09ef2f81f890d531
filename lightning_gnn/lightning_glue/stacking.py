"""Loading weights and optimiser states that were saved with one set of parameters per relation."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gnn.errors import InputError


class StackedParameters:
    """A module that holds in a few parameters what an earlier release held in many."""

    def separate_parameters(self) -> list[tuple[str, Tensor]]:
        """The earlier names in their order, each with a parameter that now holds some of it."""
        raise NotImplementedError

    def stack(self, separate: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From tensors by the earlier names, all weights or all biases or both, to today's."""
        raise NotImplementedError


def stack_weights(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook before `load_state_dict`."""
    names = [name for name, _ in module.separate_parameters()]
    if all(prefix + name in state for name in names):
        stacked = module.stack({name: state.pop(prefix + name) for name in names})
        state.update({prefix + name: tensor for name, tensor in stacked.items()})


def accept_separate_states(model: nn.Module, optimizers: list[Optimizer]) -> None:
    """Make the optimisers' `load_state_dict` stack a state of separate parameters."""
    owners: dict[Tensor, Any] = {}
    for module in model.modules():
        if isinstance(module, StackedParameters):
            owners |= dict.fromkeys(cast(nn.Module, module).parameters(), module)
    if owners:
        for optimizer in optimizers:
            optimizer.register_load_state_dict_pre_hook(partial(_stack_state, owners))


def _stack_state(
    owners: dict[Tensor, Any], optimizer: Optimizer, saved: dict[str, Any]
) -> dict[str, Any] | None:
    groups = [group["params"] for group in optimizer.param_groups]
    earlier = [_earlier_entries(parameters, owners) for parameters in groups]
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    if saved_sizes != [len(entries) for entries in earlier]:
        return None

    states: dict[Tensor, dict[str, Any]] = {}
    separate: dict[Any, dict[str, dict[str, Any]]] = {}  # by module, then by the earlier name
    for entries, group in zip(earlier, saved["param_groups"]):
        for (holder, name), number in zip(entries, group["params"]):
            if number not in saved["state"]:
                continue
            if name is None:
                states[holder] = saved["state"][number]
            else:
                separate.setdefault(holder, {})[name] = saved["state"][number]
    for module, by_name in separate.items():
        states |= _stacked_states(module, by_name)

    numbers = {p: i for i, p in enumerate(p for parameters in groups for p in parameters)}
    new_groups = []
    for parameters, group in zip(groups, saved["param_groups"]):
        settings = {key: value for key, value in group.items() if key != "param_names"}
        new_groups.append({**settings, "params": [numbers[each] for each in parameters]})
    return {"state": {numbers[p]: state for p, state in states.items()}, "param_groups": new_groups}


def _earlier_entries(
    parameters: list[Tensor], owners: dict[Tensor, Any]
) -> list[tuple[Any, str | None]]:
    """What a group held: ordinary parameters, and a stacked module with each earlier name."""
    in_group, seen = set(parameters), set()
    entries: list[tuple[Any, str | None]] = []
    for parameter in parameters:
        module = owners.get(parameter)
        if module is None:
            entries.append((parameter, None))
        elif module not in seen:
            seen.add(module)
            entries += [
                (module, name) for name, now in module.separate_parameters() if now in in_group
            ]
    return entries


def _stacked_states(
    module: Any, by_name: dict[str, dict[str, Any]]
) -> dict[Tensor, dict[str, Any]]:
    """A tensor in a state has a value for each weight. The rest, such as the step, is shared."""
    parameters = dict(module.named_parameters())
    first = next(iter(by_name.values()))
    per_weight = [key for key, value in first.items() if isinstance(value, Tensor) and value.dim()]
    shared = {key: value for key, value in first.items() if key not in per_weight}
    states: dict[Tensor, dict[str, Any]] = {}
    for key in per_weight:
        separate = {name: state[key] for name, state in by_name.items() if key in state}
        for name, tensor in module.stack(separate).items():
            if tensor.shape != parameters[name].shape:
                raise InputError(
                    f"The optimiser's {key!r} was saved for each relation, and cannot be stacked. "
                    "To resume this run, make the model with `stack_relations=False`."
                )
            states.setdefault(parameters[name], copy.deepcopy(shared))[key] = tensor
    return states
