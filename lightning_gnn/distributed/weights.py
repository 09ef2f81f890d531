"""Keeping the ranks' weights equal.

DDP starts each bucket's all-reduce when its gradients are ready. That moment depends on the rank's
own autograd graph, so two ranks could order an all-reduce and a backward exchange differently, and
hang. Here, gradients are averaged once the backward pass is over.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_gnn.distributed.group import CooperativeGroup

_UNUSED, _SPARSE, _DENSE = range(3)
_BUCKET_BYTES = 1 << 25


def broadcast(tensors: Iterable[Tensor]) -> None:
    """Collective. Take rank 0's values."""
    _in_buckets(tensors, lambda flat: dist.broadcast(flat, 0))


def average_gradients(group: CooperativeGroup, model: nn.Module) -> None:
    """Collective. A weight that only some ranks used counts as zero on the others."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    by_rank = group.compare([_gradient_kind(weight) for weight in weights])
    kinds = [max(by_weight) for by_weight in zip(*by_rank)]
    used = [(weight, kind) for weight, kind in zip(weights, kinds) if kind != _UNUSED]
    grads = [torch.zeros_like(w) if w.grad is None else w.grad.to_dense() for w, _ in used]
    _in_buckets(grads, lambda flat: dist.all_reduce(flat.div_(group.world.size)))
    for (weight, kind), grad in zip(used, grads):
        weight.grad = grad.to_sparse(1) if kind == _SPARSE else grad


def _gradient_kind(weight: Tensor) -> int:
    if weight.grad is None:
        return _UNUSED
    return _SPARSE if weight.grad.is_sparse else _DENSE


@torch.no_grad()
def _in_buckets(tensors: Iterable[Tensor], collective: Callable[[Tensor], Any]) -> None:
    """Run a collective in place on many tensors, in few messages of bounded size."""
    buckets: dict[tuple[torch.dtype, int], list[Tensor]] = defaultdict(list)
    seen = 0
    for tensor in tensors:
        seen += tensor.nbytes
        buckets[tensor.dtype, seen // _BUCKET_BYTES].append(tensor)
    for bucket in buckets.values():
        flat = torch.cat([tensor.flatten() for tensor in bucket])
        collective(flat)
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket])):
            tensor.copy_(part.view(tensor.shape))
