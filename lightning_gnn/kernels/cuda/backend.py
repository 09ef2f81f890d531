"""The Triton kernels behind the common interface."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from lightning_gnn.kernels.cpu.compact import check_batch_nodes
from lightning_gnn.kernels.cpu.neighbors import check_block_edges, count_drawn
from lightning_gnn.kernels.cpu.priority_sampling import LOGS
from lightning_gnn.kernels.cuda import buckets, compact, neighbors, priority_sampling
from lightning_gnn.kernels.cuda.gather import gather_rows
from lightning_gnn.kernels.cuda.jit import BLOCK
from lightning_gnn.kernels.device import Device
from lightning_gnn.kernels.interface import (
    BY_SOURCE,
    NO_MASK,
    EdgeMask,
    Ids,
    Kernels,
    PendingSample,
    PriorityKeys,
    SampledEdges,
    Sized,
)


class TritonKernels(Kernels):
    """`locate` gives a graph's array as the device can read it. Its contents must be valid."""

    def __init__(self, device: Device, locate: Callable[[np.ndarray], Tensor]) -> None:
        self._device = device
        self._locate = locate

    def sample_neighbors(
        self,
        indptr: np.ndarray,
        indices: np.ndarray,
        frontier: Ids,
        fanout: int,
        replace: bool,
        key: np.uint64,
        edge_mask: EdgeMask = NO_MASK,
    ) -> PendingSample:
        device = self._device
        nodes = frontier.padded
        replace = replace and fanout > 0
        bounds, sources = self._locate(indptr), self._locate(indices)
        signed_key = int(key.view(np.int64))
        starts, degrees = (device.empty((len(nodes),), torch.int64) for _ in range(2))
        counts = device.empty((len(nodes) + 1,), torch.int64)
        size = self._size(frontier)
        # Where the mask lacks a part, `counts` stands in for it, and is never read.
        kept = self._locate(edge_mask.kept) if len(edge_mask.kept) else counts
        hidden = gaps = counts
        num_hidden = len(edge_mask.hidden)
        if num_hidden:
            both = np.stack([edge_mask.hidden, edge_mask.hidden - np.arange(num_hidden)])
            hidden, gaps = self.from_host(both)
        mode = {"REPLACE": replace, "MASKED": bool(len(edge_mask.kept))}
        arrays = (bounds, nodes, size, starts, degrees, counts, kept, hidden, num_hidden)
        self._each(neighbors.count_edges, len(nodes), *arrays, len(nodes), fanout, **mode)
        ends = counts.cumsum(0) if len(nodes) else counts.zero_()

        def finish(total: int) -> SampledEdges:
            check_block_edges(total, fanout)
            size = len(frontier)
            offsets = ends[: size + 1].int()
            positions = device.empty((total,), bounds.dtype)
            found = device.empty((total,), sources.dtype)
            arrays = (nodes, starts, degrees, offsets, positions)
            # Where the total is below one fan-out, no node has edges to leave out.
            if not replace and 0 < fanout <= total:
                slots = next_power_of_2(fanout)
                tile = {"NODES": max(min(2048 // slots, 128), 1), "SLOTS": slots}
                grid = (cdiv(size, tile["NODES"]),)
                device.launch(
                    neighbors.choose_edges, grid, *arrays, size, fanout, signed_key, **tile
                )
            sizes = (num_hidden, size, 1 << size.bit_length() >> 1, total, signed_key)
            everything = (bounds, sources, *arrays, found, kept, gaps, *sizes)
            self._each(neighbors.read_edges, total, *everything, **mode)
            return SampledEdges(offsets, positions, found, degrees[:size])

        if frontier.on_host is None:
            return PendingSample(ends[-1:], finish)
        # The host has the seeds and the offsets, so the first hop need not wait for the device.
        return PendingSample(
            count_drawn(indptr, frontier.on_host, fanout, replace, edge_mask), finish
        )

    def sample_by_priority(
        self,
        indptr: np.ndarray,
        indices: np.ndarray,
        frontier: Ids,
        fanout: int,
        priorities: PriorityKeys,
        edge_mask: EdgeMask = NO_MASK,
    ) -> PendingSample:
        device = self._device
        nodes = frontier.padded
        bounds, sources = self._locate(indptr), self._locate(indices)
        thresholds = device.empty((2 * len(nodes),), torch.int64)
        degrees = device.empty((len(nodes),), torch.int64)
        counts = device.empty((len(nodes) + 1,), torch.int64).zero_()
        # Where an array is lacking, `counts` stands in for it, and is never read.
        weights = self._locate(priorities.weights) if len(priorities.weights) else counts
        kept = self._locate(edge_mask.kept) if len(edge_mask.kept) else counts
        logs = self.from_host(LOGS) if len(priorities.weights) else counts
        hidden = self.from_host(edge_mask.hidden) if len(edge_mask.hidden) else counts
        arrays = (
            bounds,
            sources,
            weights,
            logs,
            kept,
            hidden,
            nodes,
            self._size(frontier),
            thresholds,
            degrees,
        )
        keys = (
            int(key.view(np.int64))
            for key in (priorities.key, priorities.next_key, priorities.phase_key)
        )
        numbers = (len(edge_mask.hidden), fanout, *keys, priorities.moved)
        mode = {"BY_SOURCE": priorities.by == BY_SOURCE, "WEIGHTED": bool(len(priorities.weights))}
        tile = {"SLOTS": next_power_of_2(max(fanout, 1)), "TILE": 128, "num_warps": 1}

        def run(size: int, *outputs: Tensor, listing: bool) -> None:
            options = {"LIST": listing, "MASKED": bool(len(edge_mask.kept)), **mode, **tile}
            device.launch(
                priority_sampling.select_edges, (size,), *arrays, *outputs, *numbers, **options
            )

        run(len(nodes), counts, counts, counts, listing=False)
        ends = counts.cumsum(0)

        def finish(total: int) -> SampledEdges:
            check_block_edges(total, fanout)
            positions, found = (device.empty((total,), a.dtype) for a in (bounds, sources))
            run(len(frontier) if total else 0, ends, positions, found, listing=True)
            return SampledEdges(
                ends[: len(frontier) + 1].int(), positions, found, degrees[: len(frontier)]
            )

        return PendingSample(ends[-1:], finish)

    def compact(self, parts: Sequence[Tensor], num_nodes: int) -> tuple[Ids, list[Tensor]]:
        device = self._device
        sizes = [len(part) for part in parts]
        size = check_batch_nodes(sum(sizes))
        unique = device.empty((min(size, num_nodes),), torch.int64)
        local = device.empty((size,), torch.int32)
        if not size:
            return Ids.of(unique), list(local.split(sizes))
        ids = torch.cat(list(parts)).long()
        table, marks = device.empty((num_nodes,), torch.int32), device.empty((size,), torch.int32)
        self._each(compact.reset_slots, size, ids, table, size)
        self._each(compact.claim_slots, size, ids, table, size)
        self._each(compact.mark_firsts, size, ids, table, marks, size)
        ranks = marks.cumsum(0, dtype=torch.int32)
        self._each(compact.relabel, size, ids, table, ranks, unique, local, size)
        return Ids(ranks[-1:], unique), list(local.split(sizes))

    def bucket(
        self, ids: Tensor, bounds: np.ndarray, rank: int, size: int
    ) -> tuple[Tensor, Tensor, np.ndarray]:
        device = self._device
        count = len(ids)
        ordered = device.empty((count,), torch.int64)
        turns, places = (device.empty((count,), torch.int32) for _ in range(2))
        if not count:
            return ordered, places, np.zeros(size, np.int64)
        width = next_power_of_2(size)
        tile = {"BLOCK": max(min(4096 // width, BLOCK), 16), "RANKS": width}
        grid = (cdiv(count, tile["BLOCK"]),)
        counts = device.empty((size * grid[0],), torch.int32)
        limits = self.from_host(bounds) if len(bounds) else ids
        arguments = (ids, limits, turns, counts, count, rank, size)
        device.launch(buckets.count_owners, grid, *arguments, BY_HASH=not len(bounds), **tile)
        ends = counts.cumsum(0, dtype=torch.int32)
        device.launch(buckets.place_ids, grid, ids, turns, ends, ordered, places, count, **tile)
        by_turn = np.diff(self.to_host(ends[grid[0] - 1 :: grid[0]].contiguous()), prepend=0)
        return ordered, places, np.insert(by_turn[1:], rank, by_turn[0])

    def take(self, source: Tensor, index: Tensor) -> Tensor:
        return gather_rows(self._device, source, index, pinned=False)

    def resolve(self, items: Iterable[Sized]) -> None:
        unknown = [(item, item.size) for item in items if isinstance(item.size, Tensor)]
        if unknown:
            sizes = self._device.download(torch.cat([size for _, size in unknown])).tolist()
            for (item, _), size in zip(unknown, sizes):
                item.size = size

    def from_host(self, array: np.ndarray) -> Tensor:
        return self._device.upload(torch.from_numpy(array))

    def to_host(self, tensor: Tensor) -> np.ndarray:
        return self._device.download(tensor).numpy()

    def _size(self, ids: Ids) -> Tensor:
        size = ids.size
        return self._device.empty((1,), torch.int32).fill_(size) if isinstance(size, int) else size

    def _each(self, kernel: object, size: int, *args: object, **options: object) -> None:
        self._device.launch(kernel, (cdiv(size, BLOCK),), *args, BLOCK=BLOCK, **options)
