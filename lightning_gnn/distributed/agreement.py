"""How the ranks come to know what an exchange's message holds."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_gnn.distributed.routing import ExchangePlan, SendRecvSplits
from lightning_gnn.errors import InputError

_DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str
)
_MAX_DIMS = 6
_ENTRY = 3 + _MAX_DIMS  # dtype, whether it needs a gradient, dimensions, sizes
_NO_ROWS, _MISSING = -1, -2


@dataclass(frozen=True)
class TensorMeta:
    """The form of one type's rows, as all ranks have agreed on it."""

    split: SendRecvSplits
    dtype: torch.dtype
    shape: tuple[int, ...]
    requires_grad: bool  # on any rank


def agree(plan: ExchangePlan, rows: Mapping[str, Tensor]) -> dict[str, TensorMeta]:
    """Collective, with no message if the rows have the form that is settled for this exchange.

    All ranks must then find that they have. So they ask whenever one of them may rightly differ
    from the rest: if it owns no rows of a type, or could be alone in needing a gradient.
    """
    settled = plan.group.settled
    known = settled.arrive((plan.hop, torch.is_grad_enabled()))
    own = {name: (each.dtype, tuple(each.shape[1:])) for name, each in rows.items()}
    if plan.all_own_rows and own == known:
        return {
            name: TensorMeta(split, *own[name], requires_grad=_can_learn(own[name][0]))
            for name, split in plan.splits.items()
            if name in own
        }
    metas = _ask(plan, rows)
    if all(meta.requires_grad == _can_learn(meta.dtype) for meta in metas.values()):
        settled.settle({name: (meta.dtype, meta.shape) for name, meta in metas.items()})
    else:
        settled.settle(None)
    return metas


def _can_learn(dtype: torch.dtype) -> bool:
    return torch.is_grad_enabled() and (dtype.is_floating_point or dtype.is_complex)


def _ask(plan: ExchangePlan, rows: Mapping[str, Tensor]) -> dict[str, TensorMeta]:
    """Collective. A rank cannot tell from its own rows what the others will send."""
    mine = []
    for name, split in plan.splits.items():
        entry = _describe(rows.get(name), split)
        mine += entry + [0] * (_ENTRY - len(entry))
    everyone = plan.group.compare(mine, plan.tag)
    metas = {}
    for i, (name, split) in enumerate(plan.splits.items()):
        entries = [theirs[i * _ENTRY : (i + 1) * _ENTRY] for theirs in everyone]
        kinds = {
            (_DTYPES[code], tuple(sizes[:dims])) for code, _, dims, *sizes in entries if code >= 0
        }
        if len(kinds) > 1 or (kinds and any(entry[0] == _MISSING for entry in entries)):
            raise InputError(
                f"The ranks disagree on the rows of type {name!r}: they have {kinds}, or lack "
                "them. Every rank that owns such nodes must give rows of one dtype and shape."
            )
        if kinds:
            dtype, shape = kinds.pop()
            metas[name] = TensorMeta(split, dtype, shape, any(entry[1] for entry in entries))
    return metas


def _describe(rows: Tensor | None, split: SendRecvSplits) -> list[int]:
    if rows is None:
        return [_MISSING if split.owned else _NO_ROWS]
    if rows.dim() > _MAX_DIMS + 1:
        raise InputError(f"Rows of shape {rows.shape} have too many dimensions. Flatten some.")
    requires_grad = rows.requires_grad and torch.is_grad_enabled()
    return [_DTYPES.index(rows.dtype), requires_grad, rows.dim() - 1, *rows.shape[1:]]
