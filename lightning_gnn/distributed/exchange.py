"""The differentiable all-to-all of rows along a route."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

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
    """One type's rows, as all ranks have agreed on them."""

    split: SendRecvSplits
    dtype: torch.dtype
    shape: tuple[int, ...]
    learned: bool  # on any rank


@eager
def exchange(route: ExchangePlan, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Collective. From the rows of the nodes that this rank owns, those of the nodes it wants."""
    route.usage.exchanged = True
    cargo, device = _agree(route, rows), next(iter(route.splits.values())).sent_rows.device
    given = [
        rows[name] if name in rows else torch.empty(0, *c.shape, dtype=c.dtype, device=device)
        for name, c in cargo.items()
    ]
    if not any(c.learned for c in cargo.values()):
        return dict(zip(cargo, _deliver(route, list(cargo.values()), given)))
    # The token makes this exchange part of every rank's graph, whatever its own rows need, and
    # makes its backward pass wait for that of the next.
    group = route.group
    token = (
        torch.empty(0, device=device, requires_grad=True) if group.token is None else group.token
    )
    group.token, *wanted = _Exchange.apply(route, list(cargo.values()), token, *given)
    return dict(zip(cargo, wanted))


def _agree(route: ExchangePlan, rows: Mapping[str, Tensor]) -> dict[str, TensorMeta]:
    """Collective. A rank cannot tell from its own rows what the others will send."""
    mine = [route.tag]
    for name, split in route.splits.items():
        if (tensor := rows.get(name)) is None:
            entry = [_MISSING if split.owned else _NO_ROWS]
        elif tensor.dim() > _MAX_DIMS + 1:
            raise InputError(
                f"Rows of shape {tensor.shape} have too many dimensions. Flatten some."
            )
        else:
            learned = tensor.requires_grad and torch.is_grad_enabled()
            entry = [_DTYPES.index(tensor.dtype), learned, tensor.dim() - 1, *tensor.shape[1:]]
        mine += entry + [0] * (_ENTRY - len(entry))
    everyone = route.group.compare(mine)
    if any(theirs[0] != route.tag for theirs in everyone):
        raise InputError(
            "The ranks are at different exchanges. Every rank must call `block.inputs` for each "
            "block and then `batch.outputs`, in the same order, on empty batches too."
        )
    cargo = {}
    for i, (name, split) in enumerate(route.splits.items()):
        entries = [theirs[1 + i * _ENTRY : 1 + (i + 1) * _ENTRY] for theirs in everyone]
        kinds = {(_DTYPES[e[0]], tuple(e[3 : 3 + e[2]])) for e in entries if e[0] >= 0}
        if len(kinds) > 1 or (kinds and any(e[0] == _MISSING for e in entries)):
            raise InputError(
                f"The ranks disagree on the rows of type {name!r}: they have {kinds}, or lack "
                "them. Every rank that owns such nodes must give rows of one dtype and shape."
            )
        if kinds:
            cargo[name] = TensorMeta(split, *kinds.pop(), learned=any(e[1] for e in entries))
    return cargo


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, route: ExchangePlan, cargo: list[TensorMeta], token: Tensor, *rows: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.route, ctx.cargo, ctx.device = route, cargo, token.device
        ctx.set_materialize_grads(False)
        wanted = _deliver(route, cargo, rows)
        ctx.mark_non_differentiable(*(w for w, c in zip(wanted, cargo) if not c.learned))
        return token.new_empty(0), *wanted

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor | None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        route, live = ctx.route, [c.learned for c in ctx.cargo]
        if len(route.splits) > 1:
            # A type that no rank has used gets no gradient, as in one process, and does not travel.
            live = list(map(any, zip(*route.group.compare([g is not None for g in grads]))))
        cargo, given = [], []
        for c, grad, is_live in zip(ctx.cargo, grads, live):
            if is_live:
                shape = (c.split.kept + sum(c.split.incoming), *c.shape)
                cargo.append(c)
                given.append(
                    _empty(route, shape, c.dtype, ctx.device).zero_() if grad is None else grad
                )
        totals = iter(_collect(route, cargo, given))
        return None, None, None, *(next(totals) if is_live else None for is_live in live)


class _Message:
    """Bytes that hold, for each rank in turn, some rows of each type."""

    def __init__(
        self,
        route: ExchangePlan,
        cargo: Sequence[TensorMeta],
        counts: list[list[int]],
        device: torch.device,
    ) -> None:
        align = max(c.dtype.itemsize for c in cargo)
        spans: list[list[tuple[int, int]]] = [[] for _ in cargo]
        self.sizes, end = [], 0
        for rank in range(route.group.world.size):
            first = end
            for c, by_rank, found in zip(cargo, counts, spans):
                size = by_rank[rank] * math.prod(c.shape) * c.dtype.itemsize
                found.append((end, end + size))
                end += size + -size % align
            self.sizes.append(end - first)
        self.bytes = _empty(route, (end,), torch.uint8, device)
        # By type, then by rank.
        self.rows = [
            [self.bytes[a:b].view(c.dtype).view(n, *c.shape) for (a, b), n in zip(found, by_rank)]
            for c, by_rank, found in zip(cargo, counts, spans)
        ]


def _swap(route: ExchangePlan, sent: _Message, received: _Message) -> None:
    """Collective, on the default group: the only message that carries rows."""
    with stage("exchange"):
        dist.all_to_all_single(received.bytes, sent.bytes, received.sizes, sent.sizes)
    route.group.traffic.bytes_sent += len(sent.bytes)


def _deliver(route: ExchangePlan, cargo: list[TensorMeta], owned: Sequence[Tensor]) -> list[Tensor]:
    if not cargo:
        return []
    device = owned[0].device
    sent = _Message(route, cargo, [c.split.outgoing for c in cargo], device)
    for c, rows, parts in zip(cargo, owned, sent.rows):
        for index, part in zip(c.split.sent_rows.split(c.split.outgoing), parts):
            torch.index_select(rows.detach(), 0, index, out=part)
    received = _Message(route, cargo, [c.split.incoming for c in cargo], device)
    _swap(route, sent, received)
    wanted = []
    for c, rows, parts in zip(cargo, owned, received.rows):
        out = _empty(route, (c.split.kept + sum(c.split.incoming), *c.shape), c.dtype, device)
        wanted.append(torch.cat([rows.detach()[: c.split.kept], *parts], out=out))
    return wanted


def _collect(route: ExchangePlan, cargo: list[TensorMeta], grads: Sequence[Tensor]) -> list[Tensor]:
    """The transpose of `_deliver`: each owned row's gradient, summed over those who wanted it."""
    if not cargo:
        return []
    device = grads[0].device
    sent = _Message(route, cargo, [c.split.incoming for c in cargo], device)
    for c, grad, parts in zip(cargo, grads, sent.rows):
        for piece, part in zip(grad[c.split.kept :].split(c.split.incoming), parts):
            part.copy_(piece)
    received = _Message(route, cargo, [c.split.outgoing for c in cargo], device)
    _swap(route, sent, received)
    totals = []
    for c, grad, parts in zip(cargo, grads, received.rows):
        total = _empty(route, (c.split.owned, *c.shape), c.dtype, device)
        total[: c.split.kept], total[c.split.kept :] = grad[: c.split.kept], 0
        for index, part in zip(c.split.sent_rows.long().split(c.split.outgoing), parts):
            total.index_add_(0, index, part)
        totals.append(total)
    return totals


def _empty(
    route: ExchangePlan, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    if device.type == "cpu":
        return route.pool.tensor(shape, dtype)
    return torch.empty(shape, dtype=dtype, device=device)
