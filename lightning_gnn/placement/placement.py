"""Choosing where a graph's arrays live while a model trains on them, and putting them there."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gnn.distributed.world import World
from lightning_gnn.errors import InputError, check_choice, parse_bytes, size_text
from lightning_gnn.features.device_store import DeviceStore
from lightning_gnn.features.store import Storage
from lightning_gnn.features.tiers import HostTiers
from lightning_gnn.features.transfer import DeviceTransfer, Transfer
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.ownership import owned_ids
from lightning_gnn.kernels.device import Device, host_bytes, open_device
from lightning_gnn.kernels.interface import Kernels
from lightning_gnn.kernels.selftest import triton_problem
from lightning_gnn.placement.host import feature_arrays, place_on_host
from lightning_gnn.sampling.sampler import Sampler

log = logging.getLogger("lightning.pytorch.lightning_gnn")  # shown wherever Lightning's lines are
PLACES = ("auto", "device", "pinned", "mapped")
_said: set[str] = set()


class Placement:
    """Where the graph lives during a run. No choice changes a batch.

    Args:
        topology, features: "device"; "pinned" host memory, which kernels read directly; or left
            "mapped", with sampling or gathering on the CPU and staged copies. "auto" takes the
            first of these that fits. Features may also stay on "disk", with or without a GPU, which
            "auto" chooses for those that exceed the memory.
        cache_bytes: Device memory for the most-read rows of node features that are not on the
            device, as a number or like "4GB". By default it is chosen with "auto" features, else 0.
        cpu_cache_bytes: Each process's host memory for node features that are on disk or in a
            `FeatureStore`. By default, a quarter of the memory where "auto" chooses disk, else 0.
    """

    def __init__(
        self,
        topology: str = "auto",
        features: str = "auto",
        cache_bytes: int | str | None = None,
        cpu_cache_bytes: int | str | None = None,
    ) -> None:
        check_choice("topology", topology, PLACES)
        check_choice("features", features, (*PLACES, "disk"))
        self.topology, self.features = topology, features
        self.cache_bytes, self.cpu_cache_bytes = (
            None if value is None else parse_bytes(name, value)
            for name, value in (("cache_bytes", cache_bytes), ("cpu_cache_bytes", cpu_cache_bytes))
        )
        if self.cache_bytes and features == "device":
            raise InputError("Features on the device need no cache. Leave out cache_bytes.")

    @property
    def needs_triton(self) -> bool:
        return bool(self.cache_bytes or {self.topology, self.features} & {"device", "pinned"})

    def __repr__(self) -> str:
        caches = f"cache_bytes={self.cache_bytes}, cpu_cache_bytes={self.cpu_cache_bytes}"
        return f"Placement({self.topology!r}, {self.features!r}, {caches})"


@dataclass
class PlacedGraph:
    """A graph as one device reads it. By default, everything is on the host."""

    transfer: Transfer = field(default_factory=Transfer)
    store: DeviceStore | None = None
    kernels: Kernels | None = None  # None: sample on the CPU
    triton: Device | None = None  # where layers may use the Triton kernels
    summary: str = "CPU sampling and fetching"
    tiers: HostTiers = field(default_factory=HostTiers)

    def locate(self, storage: Storage) -> Storage:
        """One of the graph's arrays, as the model's device reads it."""
        storage = self.tiers.locate(storage)
        return self.store.rows_of(storage) if self.store else storage

    def close(self) -> None:
        self.tiers.close()
        if self.store:
            self.store.close()


def place(
    graph: Graph,
    config: Placement,
    samplers: Sequence[Sampler],
    target: torch.device,
    *,
    num_streams: int,
    processes: int = 1,
    owner: World | None = None,
    host_stages: bool = False,
) -> PlacedGraph:
    """`processes` share this machine's memory. An `owner` caches only its own nodes.

    `host_stages` says that the user's code takes batches on the host, before fetching.
    """
    tiers, said = place_on_host(graph, config.features, config.cpu_cache_bytes, processes)
    device = open_device(target) if target.type == "cuda" or config.needs_triton else None
    if device is None:
        if config.needs_triton:
            raise InputError(
                f"{config} needs a CUDA device, and batches go to {target}. Leave it at auto, "
                'train on a GPU, or give the DataModule device="cuda" to load without a Trainer.'
            )
        placed = PlacedGraph(tiers=tiers, summary=", ".join([PlacedGraph.summary, *said]))
        if said:
            log.info("lightning_gnn: %s", placed.summary)
        return placed
    limits = [sampler.gpu_problem() for sampler in samplers]
    if graph.needs_all_ranks:
        limits.append("A spread dataset is sampled on the host")
    limits += ["Workers and transforms before fetching take batches on the host"] * host_stages
    # Ordinary tensors, even if a sanity check's inference mode is the first to ask for them.
    with torch.inference_mode(False), device.use(None):
        placed = PlacedGraph(
            DeviceTransfer(device, num_streams), store := DeviceStore(device), tiers=tiers
        )
        try:
            arrays: dict[str, list[Any]] = {
                "topology": _topology(graph, samplers),
                "features": feature_arrays(graph),
            }
            _fill(
                placed,
                store,
                graph,
                config,
                arrays,
                next(filter(None, limits), None),
                processes,
                owner,
            )
        except BaseException:
            store.close()
            raise
        store.ready()
    placed.summary = ", ".join([placed.summary, *said])
    log.info("lightning_gnn on %s: %s", device.device, placed.summary)
    return placed


def _fill(
    placed: PlacedGraph,
    store: DeviceStore,
    graph: Graph,
    config: Placement,
    arrays: dict[str, list[Any]],
    limit: str | None,
    processes: int,
    owner: World | None,
) -> None:
    device, places = store.gpu, {"topology": config.topology, "features": config.features}
    if config.needs_triton or "auto" in places.values():
        if problem := triton_problem(device):
            _give_way(config.needs_triton, config, problem, "CPU sampling with staged copies")
            places = dict.fromkeys(places, "mapped")
        else:
            placed.triton = device
    if placed.tiers.disks or not all(isinstance(a, Tensor) for a in arrays["features"]):
        places["features"] = "staged"
    if limit and places["topology"] != "mapped":
        _give_way(config.topology != "auto", config, limit, "CPU sampling")
        places["topology"] = "mapped"

    # The model needs the other half of the device, and the system the other half of the host.
    free = device.free_bytes()
    # More than every node's features and their index can never be used.
    cacheable = sum(a.nbytes + 4 * len(a) for a in feature_arrays(graph, edges=False))
    budget = config.cache_bytes and min(config.cache_bytes, cacheable)
    room = {"device": free // 2 - (budget or 0), "pinned": host_bytes() // 2 // processes}
    parts: list[str] = []
    refusals: list[str] = []
    for name, where in places.items():
        size = sum(array.nbytes for array in arrays[name])
        if where == "auto":
            cached = name == "features" and config.cache_bytes
            fits = [p for p in room if size <= room[p] and not (cached and p == "device")]
            where = fits[0] if fits else "mapped"
        if where == "device":
            free = _take(free, size, f"{name}={where!r}")
            store.load(arrays[name])
        elif where == "pinned":
            try:
                store.pin(arrays[name], graph.file_of)
            except OSError as error:
                where, refusals = "mapped", [*refusals, f"the {name} ({error})"]
        if where in room:
            room[where] -= size
        places[name] = where
        parts.append(
            f"{name} ({size_text(size)}) {'on the device' if where == 'device' else where}"
        )
    if refusals:
        warnings.warn(f"Could not pin {' or '.join(refusals)}. Using staged copies.", stacklevel=2)

    if places["topology"] != "mapped":
        from lightning_gnn.kernels.cuda.backend import TritonKernels

        _check_topology(graph)
        placed.kernels = TritonKernels(device, store.locate)
    if budget is None and config.features == "auto" and placed.triton:
        budget = max(room["device"], 0) // 2
    if budget and places["features"] != "device":
        _take(free, budget, "cache_bytes")
        parts.append(f"cache of {size_text(_cache(store, placed.tiers, graph, budget, owner))}")
    if store.private_bytes and graph.path:
        parts.append(f"{size_text(store.private_bytes)} pinned as this process's own copy")
    placed.summary = ", ".join([f"{'GPU' if placed.kernels else 'CPU'} sampling", *parts])


def _give_way(explicit: bool, config: Placement, problem: str, instead: str) -> None:
    if explicit:
        raise InputError(f"{config} cannot be honoured. {problem}. Choose auto or mapped.")
    if problem not in _said:
        _said.add(problem)
        warnings.warn(f"{problem}. Using {instead}.", stacklevel=2)


def _take(free: int, size: int, option: str) -> int:
    if size > free:
        raise InputError(
            f"{option} needs {size_text(size)} on the device, which has {size_text(free)} free. "
            "Choose auto, pinned or mapped, with a cache that fits."
        )
    return free - size


def _topology(graph: Graph, samplers: Sequence[Sampler]) -> list[Tensor]:
    weighted = any(sampler.weighted for sampler in samplers)
    return [
        torch.as_tensor(array)
        for csc in graph.flow.edge_stores.values()
        for array in (
            csc.indptr,
            csc.indices,
            csc.out_degree,
            csc.ids,
            csc.weights if weighted else None,
        )
        if array is not None
    ]


def _check_topology(graph: Graph) -> None:
    """The CPU kernels check each id that they read. The GPU's rely on this."""
    for relation, store in graph.flow.edge_stores.items():
        degrees, sources = (
            np.diff(store.indptr, prepend=0, append=len(store.indices)),
            store.indices,
        )
        in_range = not len(sources) or 0 <= sources.min() <= sources.max() < len(store.out_degree)
        if not in_range or degrees.min() < 0 or degrees.max() >= 2**32:
            raise InputError(f"The edges of {relation} are damaged: `lightning-gnn inspect` them.")


def _cache(
    store: DeviceStore, tiers: HostTiers, graph: Graph, budget: int, owner: World | None
) -> int:
    """Uniform sampling reads a node about in proportion to its out-degree."""
    total = sum(array.nbytes for array in feature_arrays(graph, edges=False))
    taken = 0
    for name, nodes in graph.node_stores.items():
        heat = np.zeros(graph.num_nodes(name), np.int64)
        for relation, edges in graph.flow.edge_stores.items():
            heat += edges.out_degree.numpy() if relation[0] == name else 0
        mine = owned_ids(graph, name, owner).numpy() if owner else np.arange(len(heat))
        hottest = mine[np.argsort(-heat[mine], kind="stable")]
        for array in (column.storage for column in nodes.features.columns.values()):
            if array.nbytes:
                taken += store.cache(tiers.locate(array), hottest, budget * array.nbytes // total)
    return taken
