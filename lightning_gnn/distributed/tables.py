"""Tensors with a row for each node, which cooperating ranks hold in parts."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_gnn.distributed.world import World
from lightning_gnn.errors import InputError

_MESSAGE_BYTES = 1 << 26
Rows = dict[str, Tensor]


class ShardedTable(nn.Module):
    """A table of which each rank may hold a shard. Messages between ranks go through `device`.

    Between runs, rank 0 has all rows, or no rank has any yet.
    """

    def __init__(self) -> None:
        super().__init__()
        self.rows: Rows = {}
        self.owned: Tensor | None = None  # the ascending ids of `rows`; None: all
        self.world = World()

    def spread(self, world: World, owned: Tensor | None, count: int, device: torch.device) -> None:
        """Collective. Keep the `owned` of rank 0's rows."""
        kinds = {name: (rows.shape[1:], rows.dtype) for name, rows in self.rows.items()}
        same = owned is not None and self.owned is not None and owned.equal(self.owned.cpu())
        everyone = world.gather((kinds, self.owned is None, same))
        kinds, whole, _ = everyone[0]
        if kinds and not whole and not all(same for *_, same in everyone):
            raise InputError(
                "This process holds only its own part of a SparseEmbedding, from a cooperative "
                "run. Keep the same ranks and strategy, or load a checkpoint into a new model."
            )
        if not kinds:
            self.rows = {}
        elif whole and world.size > 1:
            source = self.rows if world.rank == 0 else {}
            self.rows = {
                name: _share(
                    source.get(name), torch.empty(0, *shape, dtype=dtype), count, owned, device
                )
                for name, (shape, dtype) in kinds.items()
            }
        self.world = world
        self.owned = owned

    def collect(self, device: torch.device) -> Rows | None:
        """Collective, for a sharded table. Rank 0 gets all rows on its host, the others None."""
        assert self.owned is not None
        sizes = self.world.gather(len(self.owned))
        mine = self.materialize()
        if self.world.rank:
            for rows in (self.owned, *mine.values()):
                for part in _parts(rows):
                    dist.send(rows[part].to(device), 0)
            return None
        whole = {k: v.new_empty(sum(sizes), *v.shape[1:], device="cpu") for k, v in mine.items()}
        for rank, size in enumerate(sizes):
            ids = _receive(self.owned, size, rank, device)
            for name, rows in mine.items():
                whole[name][ids] = _receive(rows, size, rank, device)
        return whole

    def materialize(self) -> Rows:
        """Return `rows`, after making them if there are none yet."""
        raise NotImplementedError


def tables_of(model: nn.Module) -> dict[str, ShardedTable]:
    """The model's tables that are sharded now, by the prefix of their keys in the state."""
    return {
        f"{path}." if path else "": module
        for path, module in model.named_modules()
        if isinstance(module, ShardedTable) and module.owned is not None
    }


def concatenate(world: World, tensors: list[Tensor]) -> list[Tensor]:
    """Collective. Each tensor's rows from all ranks. A rank's tensors have one length."""
    sizes = tensors[0].new_zeros(world.size, dtype=torch.int64)
    sizes[world.rank] = len(tensors[0])
    counts = world.sum(sizes).tolist()
    joined = []
    for rows in tensors:
        padded = rows.new_zeros(max(*counts, 1), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded)
        joined.append(torch.cat([part[:count] for part, count in zip(parts, counts)]))
    return joined


def _parts(like: Tensor, count: int | None = None) -> Iterator[slice]:
    count = len(like) if count is None else count
    size = max(_MESSAGE_BYTES // (like.shape[1:].numel() * like.itemsize), 1)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def _share(
    source: Tensor | None, like: Tensor, count: int, owned: Tensor | None, device: torch.device
) -> Tensor:
    """Collective. Broadcast rank 0's `source` in parts, of which each rank keeps the `owned`."""
    out = like.new_empty(count if owned is None else len(owned), *like.shape[1:])
    done = 0
    for part in _parts(like, count):
        rows = like.new_empty(part.stop - part.start, *like.shape[1:], device=device)
        if source is not None:
            rows.copy_(source[part])
        dist.broadcast(rows, 0)
        if owned is not None:
            rows = rows[owned[done : int(torch.searchsorted(owned, part.stop))] - part.start]
        out[done : done + len(rows)] = rows
        done += len(rows)
    return out


def _receive(like: Tensor, count: int, rank: int, device: torch.device) -> Tensor:
    if not rank:
        return like.cpu()
    out = like.new_empty(count, *like.shape[1:], device="cpu")
    for part in _parts(like, count):
        rows = torch.empty_like(out[part], device=device)
        dist.recv(rows, rank)
        out[part] = rows
    return out
