"""The samplers that draw up to a fan-out of each node's edges."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lightning_gnn.errors import InputError, check_choice, check_int
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.reverses import reverse_relations
from lightning_gnn.graph.schema import Relation, Schema
from lightning_gnn.kernels.cpu.backend import as_pending
from lightning_gnn.kernels.cpu.priority_sampling import NO_CUTOFFS, sample_by_priority
from lightning_gnn.kernels.cpu.rng import derive_key
from lightning_gnn.kernels.interface import (
    BY_EDGE,
    BY_SOURCE,
    BY_TIME,
    Cutoffs,
    PendingSample,
    PriorityKeys,
)
from lightning_gnn.sampling.request import Draw, HopRequest
from lightning_gnn.sampling.sampler import Sampler

Fanouts = Iterable[int | Mapping[Any, int]]
_OTHERS = "*"
_MAX_FANOUT = 2**31 - 1
_MAX_GPU_FANOUT = 1024  # the kernels keep a node's choices in registers
_UNWEIGHTED = np.empty(0, np.float32)


class _FanoutSampler(Sampler):
    replace = False

    def __init__(self, fanouts: Fanouts, weighted: bool) -> None:
        if not isinstance(fanouts, Iterable) or isinstance(fanouts, str | Mapping):
            raise InputError(
                f"fanouts must be a list with one entry per hop, such as [15, 10], not {fanouts!r}."
            )
        check_choice("weighted", weighted, (True, False))
        self.fanouts = [_check_entry(hop, entry) for hop, entry in enumerate(fanouts)]
        self.weighted = bool(weighted)
        super().__init__(len(self.fanouts))

    def bind(self, graph: Graph) -> Draw:
        if type(self).choose is not Sampler.choose:
            raise InputError(f"{type(self).__name__}.choose would never run. Subclass `Sampler`.")
        fanouts = [_by_relation(i, entry, graph.schema) for i, entry in enumerate(self.fanouts)]
        stores = graph.flow.edge_stores.items()
        weights = {r: s.weights for r, s in stores if self.weighted and s.weights is not None}
        if self.weighted and not weights:
            raise InputError(
                "Weighted sampling needs edge weights. Set `weight` in the spec, or give "
                "`edge_weight=` to `from_tensors`."
            )
        return lambda request: self._sample(
            graph,
            request,
            fanouts[request.hop][request.relation],
            weights.get(request.relation, _UNWEIGHTED),
        )

    def gpu_problem(self) -> str | None:
        entries = [entry.values() if isinstance(entry, dict) else [entry] for entry in self.fanouts]
        largest = max((fanout for entry in entries for fanout in entry), default=0)
        if self.temporal or (self.weighted and self.replace):
            kind = "Temporal sampling" if self.temporal else "Weighted sampling with replacement"
            return f"{kind} has no GPU kernel"
        if largest <= _MAX_GPU_FANOUT or self.replace:
            return None
        return f"The GPU samples fan-outs of -1 or up to {_MAX_GPU_FANOUT}, not {largest}"

    def _sample(
        self, graph: Graph, request: HopRequest, fanout: int, weights: np.ndarray
    ) -> PendingSample:
        """Uniformly."""
        csc = (request.store.indptr, request.store.indices)
        return request.kernels.sample_neighbors(
            *csc, request.frontier, fanout, self.replace, request.key, request.edge_mask
        )


class NeighborSampler(_FanoutSampler):
    """Draws each node's neighbours, independently of other nodes'.

    Args:
        fanouts: Neighbours per node at each hop, starting next to the seeds; -1 takes all. An
            entry may be a dict by relation (a name or a triple), with "*" for all others.
            An empty list gives batches with no blocks.
        replace: Draw with replacement, so that each node with a neighbour gets the full fan-out.
        weighted: Draw in proportion to the edges' weights, in the relations that have them.
        temporal: Keep only edges before each seed's time, and draw "uniform"ly or the "latest".
    """

    def __init__(
        self,
        fanouts: Fanouts,
        *,
        replace: bool = False,
        weighted: bool = False,
        temporal: str | None = None,
    ) -> None:
        super().__init__(fanouts, weighted)
        check_choice("replace", replace, (True, False))
        check_choice("temporal", temporal, (None, "uniform", "latest"))
        if temporal == "latest" and (replace or weighted):
            raise InputError('temporal="latest" draws nothing. Leave out `replace` and `weighted`.')
        self.replace, self.temporal = bool(replace), temporal

    def bind(self, graph: Graph) -> Draw:
        if self.temporal and not sum(_times(graph, r)[0].size for r in graph.flow.edge_stores):
            raise InputError(
                "Temporal sampling needs times on edges or on their sources. Set `time` in the "
                "spec, or give `edge_time=` or `node_time=` to `from_tensors`."
            )
        timed = [r for r, store in graph.edge_stores.items() if store.time is not None]
        for relation in timed if self.temporal else ():
            for other in set(reverse_relations(graph, relation)) - set(timed):
                raise InputError(
                    f"{other} is the reverse of {relation}, but has no times, so it would show "
                    "future edges. Give it the same times."
                )
        return super().bind(graph)

    def _sample(
        self, graph: Graph, request: HopRequest, fanout: int, weights: np.ndarray
    ) -> PendingSample:
        cutoffs, csc = NO_CUTOFFS, (request.store.indptr, request.store.indices)
        if request.times is not None and (times := _times(graph, request.relation))[0].size:
            cutoffs = Cutoffs(request.times, *times)
        if not fanout or not (len(weights) or len(cutoffs.times)):
            return super()._sample(graph, request, fanout, weights)
        priorities = PriorityKeys(
            BY_TIME if self.temporal == "latest" else BY_EDGE, weights, request.key
        )
        if not self.temporal and not self.replace:
            return request.kernels.sample_by_priority(
                *csc, request.frontier, fanout, priorities, request.edge_mask
            )
        nodes = request.frontier.exact.numpy()
        return as_pending(
            sample_by_priority(
                *csc,
                nodes,
                fanout,
                priorities,
                request.pool,
                request.edge_mask,
                cutoffs,
                self.replace,
            )
        )


class LaborSampler(_FanoutSampler):
    """LABOR-0: each node keeps the neighbours with the lowest variates, which all nodes share.

    A node's own sample is as `NeighborSampler`'s, but the samples overlap, so fewer rows are read.

    Args:
        fanouts, weighted: As for `NeighborSampler`.
        layer_dependency: Use the same variates at every hop, which reads fewer rows still.
        batch_dependency: κ. A node keeps its variate for κ training steps, which helps a cache.
    """

    def __init__(
        self,
        fanouts: Fanouts,
        *,
        weighted: bool = False,
        layer_dependency: bool = False,
        batch_dependency: int = 1,
    ) -> None:
        super().__init__(fanouts, weighted)
        check_choice("layer_dependency", layer_dependency, (True, False))
        self.layer_dependency = bool(layer_dependency)
        self.batch_dependency = check_int("batch_dependency", batch_dependency, 1)

    def _sample(
        self, graph: Graph, request: HopRequest, fanout: int, weights: np.ndarray
    ) -> PendingSample:
        if not fanout or (fanout < 0 and not len(weights)):
            return super()._sample(graph, request, fanout, weights)
        at, what = (
            request.position,
            ("labor", 0 if self.layer_dependency else request.hop, request.relation[0]),
        )
        if at.epoch is None:
            priorities = PriorityKeys(BY_SOURCE, weights, at.key(*what))
        else:
            # Each node changes its variate at a phase of its own, so a κ-th do at each step.
            period, phase = divmod(at.epoch * at.num_steps + at.step, self.batch_dependency)
            keys = [derive_key(at.seed, *what, part) for part in (period, period + 1, "phase")]
            moved = (phase << 32) // self.batch_dependency
            priorities = PriorityKeys(BY_SOURCE, weights, keys[0], keys[1], keys[2], moved)
        csc = (request.store.indptr, request.store.indices)
        return request.kernels.sample_by_priority(
            *csc, request.frontier, fanout, priorities, request.edge_mask
        )


def skipped_relations(sampler: Sampler, schema: Schema) -> list[set[Relation]]:
    """For each hop, those with a fan-out of 0."""
    entries = sampler.fanouts if isinstance(sampler, _FanoutSampler) else ()
    hops = (_by_relation(hop, entry, schema) for hop, entry in enumerate(entries))
    return [{relation for relation, fanout in hop.items() if not fanout} for hop in hops]


def _times(graph: Graph, relation: Relation) -> tuple[np.ndarray, bool]:
    """The edges' times, or else their sources', and which. Empty for a timeless relation."""
    if (times := graph.flow.edge_stores[relation].times) is not None:
        return times, False
    of_nodes = graph.node_stores[relation[0]].time
    return NO_CUTOFFS.times if of_nodes is None else of_nodes.numpy(), True


def _check_entry(hop: int, entry: Any) -> int | dict[Any, int]:
    def check(option: str, fanout: Any) -> int:
        return min(check_int(option, fanout, -1), _MAX_FANOUT)

    if isinstance(entry, Mapping):
        return {
            key: check(f"fanouts[{hop}][{key!r}]", entry[key]) for key in sorted(entry, key=str)
        }
    return check(f"fanouts[{hop}]", entry)


def _by_relation(hop: int, entry: int | dict[Any, int], schema: Schema) -> dict[Relation, int]:
    if isinstance(entry, int):
        return dict.fromkeys(schema.relations, entry)
    fanouts = dict.fromkeys(schema.relations, entry[_OTHERS]) if _OTHERS in entry else {}
    fanouts |= {schema.flowing(schema.relation(k)): n for k, n in entry.items() if k != _OTHERS}
    if missing := [relation for relation in schema.relations if relation not in fanouts]:
        raise InputError(
            f"fanouts[{hop}] leaves out {len(missing)} relation(s), for example {missing[0]}. "
            f'Give each a fan-out (0 skips it), or add "{_OTHERS}" for all others.'
        )
    return fanouts
