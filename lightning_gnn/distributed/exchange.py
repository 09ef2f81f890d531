"""The differentiable all-to-all of rows that an `ExchangePlan` describes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_gnn.distributed.routing import ExchangePlan, SendRecvSplits
from lightning_gnn.errors import InputError
from lightning_gnn.kernels.eager import eager
from lightning_gnn.timing import stage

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


@eager
def exchange(plan: ExchangePlan, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Collective. From the rows of the nodes that this rank owns, those of the nodes it wants."""
    plan.usage.exchanged = True
    by_type = _agree(plan, rows)
    metas = list(by_type.values())
    device = next(iter(plan.splits.values())).sent_rows.device
    owned = [
        rows[name] if name in rows else torch.empty(0, *meta.shape, dtype=meta.dtype, device=device)
        for name, meta in by_type.items()
    ]
    if not any(meta.requires_grad for meta in metas):
        return dict(zip(by_type, _send_rows(plan, metas, owned)))
    # The token makes this exchange part of every rank's graph, whatever its own rows need, and
    # makes its backward pass wait for that of the next.
    token = plan.group.token
    if token is None:
        token = torch.empty(0, device=device, requires_grad=True)
    plan.group.token, *wanted = _Exchange.apply(plan, metas, token, *owned)
    return dict(zip(by_type, wanted))


def _agree(plan: ExchangePlan, rows: Mapping[str, Tensor]) -> dict[str, TensorMeta]:
    """Collective. A rank cannot tell from its own rows what the others will send."""
    mine = [plan.tag]
    for name, split in plan.splits.items():
        entry = _describe(rows.get(name), split)
        mine += entry + [0] * (_ENTRY - len(entry))
    everyone = plan.group.compare(mine)
    if any(theirs[0] != plan.tag for theirs in everyone):
        raise InputError(
            "The ranks are at different exchanges. Every rank must call `block.inputs` for each "
            "block and then `batch.outputs`, in the same order, on empty batches too."
        )
    metas = {}
    for i, (name, split) in enumerate(plan.splits.items()):
        entries = [theirs[1 + i * _ENTRY : 1 + (i + 1) * _ENTRY] for theirs in everyone]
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


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: ExchangePlan, metas: list[TensorMeta], token: Tensor, *rows: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.plan = plan
        ctx.metas = metas
        ctx.device = token.device
        ctx.set_materialize_grads(False)
        wanted = _send_rows(plan, metas, rows)
        constants = (out for out, meta in zip(wanted, metas) if not meta.requires_grad)
        ctx.mark_non_differentiable(*constants)
        return token.new_empty(0), *wanted

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        plan = ctx.plan
        used = [meta.requires_grad for meta in ctx.metas]
        if len(plan.splits) > 1:
            # A type that no rank has used gets no gradient, as in one process, and does not travel.
            by_rank = plan.group.compare([grad is not None for grad in grads])
            used = [any(flags) for flags in zip(*by_rank)]
        metas, given = [], []
        for meta, grad, is_used in zip(ctx.metas, grads, used):
            if not is_used:
                continue
            if grad is None:
                shape = (meta.split.wanted, *meta.shape)
                grad = _empty(plan, shape, meta.dtype, ctx.device).zero_()
            metas.append(meta)
            given.append(grad)
        totals = iter(_ReturnGradients.apply(plan, metas, *given) if given else ())
        return None, None, None, *(next(totals) if is_used else None for is_used in used)


class _ReturnGradients(torch.autograd.Function):
    """Under `create_graph=True` this is on the way from the result to the incoming gradients.

    `once_differentiable` puts its error beside that way, where `autograd.grad` never meets it.
    """

    @staticmethod
    def forward(
        ctx: Any, plan: ExchangePlan, metas: list[TensorMeta], *grads: Tensor
    ) -> tuple[Tensor, ...]:
        return tuple(_return_gradients(plan, metas, grads))

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError('Cooperative mode has no second derivative. Use strategy="ddp".')


class _Message:
    """Bytes that hold, for each rank in turn, some rows of each type."""

    def __init__(
        self,
        plan: ExchangePlan,
        metas: Sequence[TensorMeta],
        counts: list[list[int]],
        device: torch.device,
    ) -> None:
        align = max(meta.dtype.itemsize for meta in metas)
        spans: list[list[slice]] = [[] for _ in metas]
        self.sizes = []
        end = 0
        for rank in range(plan.group.world.size):
            first = end
            for meta, type_counts, type_spans in zip(metas, counts, spans):
                size = type_counts[rank] * math.prod(meta.shape) * meta.dtype.itemsize
                type_spans.append(slice(end, end + size))
                end += size + -size % align
            self.sizes.append(end - first)
        self.bytes = _empty(plan, (end,), torch.uint8, device)
        # By type, then by rank.
        self.rows = [
            [
                self.bytes[span].view(meta.dtype).view(count, *meta.shape)
                for span, count in zip(type_spans, type_counts)
            ]
            for meta, type_counts, type_spans in zip(metas, counts, spans)
        ]


def _swap(plan: ExchangePlan, sent: _Message, received: _Message) -> None:
    """Collective, on the default group: the only message that carries rows."""
    with stage("exchange"):
        dist.all_to_all_single(received.bytes, sent.bytes, received.sizes, sent.sizes)
    plan.group.traffic.bytes_sent += len(sent.bytes)


def _send_rows(
    plan: ExchangePlan, metas: list[TensorMeta], owned: Sequence[Tensor]
) -> list[Tensor]:
    if not metas:
        return []
    device = owned[0].device
    sent = _Message(plan, metas, [meta.split.outgoing for meta in metas], device)
    for meta, rows, parts in zip(metas, owned, sent.rows):
        for index, part in zip(meta.split.sent_rows.split(meta.split.outgoing), parts):
            torch.index_select(rows.detach(), 0, index, out=part)
    received = _Message(plan, metas, [meta.split.incoming for meta in metas], device)
    _swap(plan, sent, received)
    wanted = []
    for meta, rows, parts in zip(metas, owned, received.rows):
        out = _empty(plan, (meta.split.wanted, *meta.shape), meta.dtype, device)
        wanted.append(torch.cat([rows.detach()[: meta.split.kept], *parts], out=out))
    return wanted


def _return_gradients(
    plan: ExchangePlan, metas: list[TensorMeta], grads: Sequence[Tensor]
) -> list[Tensor]:
    """The transpose of `_send_rows`: each owned row's gradient, summed over all that wanted it."""
    if not metas:
        return []
    device = grads[0].device
    sent = _Message(plan, metas, [meta.split.incoming for meta in metas], device)
    for meta, grad, parts in zip(metas, grads, sent.rows):
        for piece, part in zip(grad[meta.split.kept :].split(meta.split.incoming), parts):
            part.copy_(piece)
    received = _Message(plan, metas, [meta.split.outgoing for meta in metas], device)
    _swap(plan, sent, received)
    totals = []
    for meta, grad, parts in zip(metas, grads, received.rows):
        split = meta.split
        total = _empty(plan, (split.owned, *meta.shape), meta.dtype, device)
        total[: split.kept] = grad[: split.kept]
        total[split.kept :] = 0
        for index, part in zip(split.sent_rows.long().split(split.outgoing), parts):
            total.index_add_(0, index, part)
        totals.append(total)
    return totals


def _empty(
    plan: ExchangePlan, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    if device.type == "cpu":
        return plan.pool.tensor(shape, dtype)
    return torch.empty(shape, dtype=dtype, device=device)
