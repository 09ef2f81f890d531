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
from lightning_gnn.distributed.tables import concatenate
from lightning_gnn.distributed.trail import Collective
from lightning_gnn.distributed.world import World

_UNUSED, _DENSE = -2, -1  # any other kind of gradient is sparse, in that many dimensions
_BUCKET_BYTES = 1 << 25


def broadcast(tensors: Iterable[Tensor]) -> None:
    """Collective. Take rank 0's values."""
    _in_buckets(tensors, lambda flat: dist.broadcast(flat, 0))


def trainable(model: nn.Module) -> list[tuple[str, torch.Size]]:
    """The names and shapes of the weights that learn."""
    return [(name, each.shape) for name, each in model.named_parameters() if each.requires_grad]


def average_gradients(group: CooperativeGroup, model: nn.Module) -> None:
    """Collective. A weight that only some ranks used counts as zero on the others."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    names = trainable(model)
    if group.settled.arrive("weights") == names:
        group.trail.add(Collective.WEIGHT_GRADIENTS)
        _average_all(group.world, weights)
        return
    by_rank = group.compare([_gradient_kind(weight) for weight in weights])
    kinds = [_common_kind(by_weight) for by_weight in zip(*by_rank)]
    group.settled.settle(names if set(kinds) == {_DENSE} else None)
    _average_dense(group.world, [w for w, kind in zip(weights, kinds) if kind == _DENSE])
    for weight, kind in zip(weights, kinds):
        if kind not in (_UNUSED, _DENSE):
            _average_sparse(group.world, weight, sparse_dims=kind)


def _gradient_kind(weight: Tensor) -> int:
    if weight.grad is None:
        return _UNUSED
    return weight.grad.sparse_dim() if weight.grad.is_sparse else _DENSE


def _common_kind(by_rank: Iterable[int]) -> int:
    used = set(by_rank) - {_UNUSED}
    if not used:
        return _UNUSED
    return used.pop() if len(used) == 1 else _DENSE


def _average_all(world: World, weights: list[nn.Parameter]) -> None:
    """With no agreement: which weights were used travels with the gradients."""
    unused = [number for number, weight in enumerate(weights) if weight.grad is None]
    usage = weights[0].new_ones(len(weights))
    if unused:
        usage[unused] = 0
    _average_dense(world, weights, usage)
    if unused:  # only then must this rank wait for a device
        for weight, share in zip(weights, usage.tolist()):
            if not share:
                weight.grad = None


def _average_dense(world: World, weights: list[nn.Parameter], *others: Tensor) -> None:
    grads = [torch.zeros_like(w) if w.grad is None else w.grad.to_dense() for w in weights]
    _in_buckets([*grads, *others], lambda flat: dist.all_reduce(flat.div_(world.size)))
    for weight, grad in zip(weights, grads):
        weight.grad = grad


@torch.no_grad()
def _average_sparse(world: World, weight: Tensor, sparse_dims: int) -> None:
    """Only the rows that have a gradient travel."""
    if weight.grad is None:
        places = weight.new_empty(0, sparse_dims, dtype=torch.int64)
        rows = weight.new_empty(0, *weight.shape[sparse_dims:])
    else:
        grad = weight.grad.coalesce()
        places, rows = grad.indices().T, grad.values()
    places, rows = concatenate(world, [places, rows / world.size])
    joined = torch.sparse_coo_tensor(places.T, rows, weight.shape, check_invariants=False)
    weight.grad = joined.coalesce()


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
