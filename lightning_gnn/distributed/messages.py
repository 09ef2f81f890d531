"""The all-to-all of host arrays."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from lightning_gnn.distributed.world import World
from lightning_gnn.errors import InputError
from lightning_gnn.private_apis import group_all_to_all

_HEADER_BYTES = 24  # three int64: the tag, this part's length, and the sender's longest
_PADDED_BYTES = 1 << 20  # beside a longer part, a second message costs little
_RECENT = 8  # calls, which cover all hops of a step


class PaddedAllToAll:
    """Sends bytes whose lengths the receivers do not know, mostly in one message.

    Parts are padded to a length that all ranks work out alike from the recent calls. Only if one is
    longer does a second message bring the rest. So the first fits even on a rank that has strayed.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._recent_lengths = deque([0], _RECENT)

    def swap(self, group: Any, parts: Sequence[np.ndarray], tag: int) -> list[np.ndarray]:
        """Collective. Send a uint8 array to each other rank, in their order, and get theirs."""
        room = 8 * math.ceil(1.25 * max(self._recent_lengths) / 8)
        sent = np.zeros((len(parts), _HEADER_BYTES + room), np.uint8)
        own_longest = max(map(len, parts))
        for row, part in zip(sent, parts):
            row[:_HEADER_BYTES].view(np.int64)[:] = tag, len(part), own_longest
            row[_HEADER_BYTES : _HEADER_BYTES + len(part)] = part[:room]
        sizes = [_HEADER_BYTES + room] * len(parts)
        received = self._send(group, sent.ravel(), sizes, sizes).reshape(sent.shape)

        tags, lengths, longest_by_rank = received[:, :_HEADER_BYTES].copy().view(np.int64).T
        if (tags != tag).any():
            raise InputError(
                "The ranks are loading different batches. In cooperative mode, every rank must "
                "iterate the same loaders, equally far and in the same order."
            )
        longest = max(own_longest, int(longest_by_rank.max()))
        self._recent_lengths.append(longest if longest <= _PADDED_BYTES else 0)
        heads = [row[_HEADER_BYTES:][:length] for row, length in zip(received, lengths)]
        if longest <= room:
            return heads

        rests = [part[room:] for part in parts]
        incoming = np.maximum(lengths - room, 0)
        tails = self._send(group, np.concatenate(rests), list(map(len, rests)), incoming.tolist())
        return [np.concatenate(pair) for pair in zip(heads, np.split(tails, incoming.cumsum()))]

    def _send(
        self, group: Any, sent: np.ndarray, outgoing: list[int], incoming: list[int]
    ) -> np.ndarray:
        rank = self._world.rank
        received = np.empty(sum(incoming), np.uint8)
        dist.all_to_all_single(
            torch.from_numpy(received),
            torch.from_numpy(sent),
            [*incoming[:rank], 0, *incoming[rank:]],
            [*outgoing[:rank], 0, *outgoing[rank:]],
            group=group,
        )
        return received


def swap_bytes(
    group: Any, rows: np.ndarray, outgoing: Sequence[int], incoming: Sequence[int]
) -> np.ndarray:
    """Collective. Rows of any dtype: `outgoing[r]` go to rank r, and `incoming[r]` come from it."""
    out = np.empty((sum(incoming), *rows.shape[1:]), rows.dtype)
    row_bytes = rows.itemsize * math.prod(rows.shape[1:])
    incoming_bytes = [int(count) * row_bytes for count in incoming]
    outgoing_bytes = [int(count) * row_bytes for count in outgoing]
    group_all_to_all(group, _as_bytes(out), _as_bytes(rows), incoming_bytes, outgoing_bytes)
    return out


def _as_bytes(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8))
