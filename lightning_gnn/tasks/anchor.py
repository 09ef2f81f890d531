"""Seeds that are anchors, each of which should retrieve its targets from all nodes of a type."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from lightning_gnn.errors import InputError, check_choice, check_int
from lightning_gnn.graph.csr import CSR
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import LABEL_EDGES, Relation
from lightning_gnn.kernels.buffers import BufferPool
from lightning_gnn.kernels.cpu.negatives import pick_many
from lightning_gnn.kernels.cpu.neighbors import sample_neighbors
from lightning_gnn.kernels.cpu.pairs import joined
from lightning_gnn.kernels.interface import NO_MASK
from lightning_gnn.sampling.message_graph import MessageGraph
from lightning_gnn.tasks.anchor_labels import DEFAULT_FRACTION, AnchorLabels, label_edges
from lightning_gnn.tasks.edge import target_relations
from lightning_gnn.tasks.exclusion import EdgeExcluder
from lightning_gnn.tasks.node import NodeSeeds
from lightning_gnn.tasks.seeds import Candidates, Pairs, Seeds, distinct_outputs
from lightning_gnn.tasks.splitting import Splitting
from lightning_gnn.tasks.task import SeedSet, Step, Task, digest_of, refuse_times


class AnchorTask(Task):
    """Retrieval. Anchors are sources of the target relation, and candidates its destinations.

    Args:
        target: The relation. Defaults to the one that has label tables.
        fraction: Of its edges, to take as positives where it has no label tables; by default 0.3.
            They then carry no messages.
        max_positives, max_hard_negatives: For each anchor in a training step; -1 takes all.
        random_negatives: Uniform candidates, shared by the global batch.
        in_batch_negatives: Each anchor also meets the others' positives and hard negatives.
        remove_accidental_hits: No candidate counts as a negative of an anchor that has it as a
            positive or, in training's message graph, as a neighbour in the relation.
        train, val, test, predict, split, fold: As for `NodeTask`, of anchors. By default, 10% and
            10% of the nodes that have a positive are held out by hash. `predict` may also be
            "anchors" (the default) or "candidates", for all nodes of that type.
    """

    def __init__(
        self,
        target: str | Relation | None = None,
        *,
        fraction: float | None = None,
        max_positives: int = 16,
        max_hard_negatives: int = 16,
        random_negatives: int = 512,
        in_batch_negatives: bool = True,
        remove_accidental_hits: bool = True,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        split: Mapping[str, Any] | None = None,
        fold: Sequence[int] | None = None,
    ) -> None:
        if fraction is not None and not (type(fraction) in (int, float) and 0 < fraction <= 1):
            raise InputError(f"fraction must be above 0 and at most 1, not {fraction!r}.")
        check_choice("in_batch_negatives", in_batch_negatives, (True, False))
        check_choice("remove_accidental_hits", remove_accidental_hits, (True, False))
        self.target, self.fraction = target, fraction
        self.max_positives = check_int(
            "max_positives", max_positives, 1 - 2 * (max_positives == -1)
        )
        self.max_hard_negatives = check_int("max_hard_negatives", max_hard_negatives, -1)
        self.random_negatives = check_int("random_negatives", random_negatives, 0)
        self.in_batch_negatives = bool(in_batch_negatives)
        self.remove_accidental_hits = bool(remove_accidental_hits)
        if isinstance(predict, str):
            check_choice("predict", predict, ("anchors", "candidates"))
        self._candidates = isinstance(predict, str) and predict == "candidates"
        predict = None if isinstance(predict, str) else predict
        given = {"train": train, "val": val, "test": test, "predict": predict}
        self._splitting = Splitting(given, split, fold)

    def targets(self, graph: Graph) -> list[Relation]:
        targets = target_relations(
            graph.schema, self.target, lambda edge: edge.label_edges or edge.anchors
        )
        if len(targets) > 1:
            raise InputError(f"An AnchorTask has one target relation, not {targets}.")
        return targets

    def bind(self, graph: Graph, temporal: bool = False) -> Callable[[str], SeedSet]:
        refuse_times(self, temporal)
        (relation,) = self.targets(graph)
        tables = [name for name in graph.edge_stores[relation].label_edges if name in LABEL_EDGES]
        if tables and self.fraction is not None:
            raise InputError(
                f"{relation} has the label tables {list(tables)}, and the task has fraction="
                f"{self.fraction}. Take positives from one or the other."
            )
        if tables and "positives" not in tables:
            raise InputError(f"{relation} has `negatives` but no `positives`. Add that table.")
        excluder = EdgeExcluder(graph, [relation], "pair")
        stored = graph.schema.edges[relation].anchors.get("fraction", DEFAULT_FRACTION)
        fraction = None if tables else self.fraction or stored
        labels = cache(lambda: label_edges(graph, relation, fraction, self._splitting, excluder))

        def seeds(split: str) -> SeedSet:
            anchors = AnchorSeeds(self, graph, relation, labels(), split, excluder)
            return anchors.candidates() if split == "predict" and self._candidates else anchors

        return seeds


@dataclass(frozen=True)
class _AnchorTargets:
    anchor: np.ndarray  # a position among the anchors, ascending
    target: np.ndarray

    def of(self, part: slice) -> "_AnchorTargets":
        start, stop = np.searchsorted(self.anchor, [part.start, part.stop])
        return _AnchorTargets(self.anchor[start:stop] - part.start, self.target[start:stop])


class AnchorSeeds(SeedSet):
    def __init__(
        self,
        task: AnchorTask,
        graph: Graph,
        relation: Relation,
        labels: AnchorLabels,
        split: str,
        excluder: EdgeExcluder,
    ) -> None:
        self._task, self._graph, self._labels, self._split = task, graph, labels, split
        self._excluder, self._anchors = excluder, labels.anchors[split]
        self.relation = relation
        self.messages: MessageGraph = labels.messages

    def __len__(self) -> int:
        return len(self._anchors)

    def take(self, step: Step) -> Seeds:
        task, (src_type, _, dst_type) = self._task, self.relation
        everyone, training = self._anchors[step.positions], self._split == "train"
        anchors = everyone[step.mine]
        limits = {"train": (task.max_positives, task.max_hard_negatives), "predict": (0, 0)}
        most_positives, most_hard = limits.get(self._split, (-1, task.max_hard_negatives))
        all_positives = _draw(
            self._labels.positives, everyone, most_positives, step.key("positives")
        )
        all_hard = _draw(self._labels.negatives, everyone, most_hard, step.key("hard negatives"))
        positives, hard = all_positives.of(step.mine), all_hard.of(step.mine)

        count = task.random_negatives * (self._split != "predict")
        shared = [
            pick_many(step.key("random"), count, np.empty(0), self._graph.num_nodes(dst_type))
        ]
        if task.in_batch_negatives and training:
            # Cooperating ranks compute every anchor's targets anyway, so each can ask for them all.
            others = (all_positives, all_hard) if step.cooperative else (positives, hard)
            shared += [drawn.target for drawn in others]
        for_all = np.concatenate(shared)
        columns = np.unique(np.concatenate([for_all, hard.target]))
        negative = np.tile(np.isin(columns, for_all), (len(anchors), 1))
        if task.remove_accidental_hits:
            negative[tuple(self.known(anchors, columns))] = False
        negative[hard.anchor, np.searchsorted(columns, hard.target)] = True

        targets = np.concatenate([positives.target, hard.target])
        wanted = [(src_type, anchors), (dst_type, targets), (dst_type, columns)]
        outputs, (anchor_rows, target_rows, column_rows) = distinct_outputs(self._graph, wanted)
        owner = torch.from_numpy(np.concatenate([positives.anchor, hard.anchor]))
        labels = (np.arange(len(targets)) < len(positives.target)).astype(np.float32)
        pairs = Pairs(
            torch.stack([anchor_rows[owner], target_rows]), torch.from_numpy(labels), owner
        )
        hidden = {}
        if training and self._labels.are_edges_too:
            ends = everyone[all_positives.anchor], all_positives.target
            hidden = self._excluder.hide_pairs(self.relation, *ends)
        return Seeds(
            {src_type: torch.from_numpy(anchors)},
            {},
            outputs,
            pairs={self.relation: pairs},
            candidates=Candidates(anchor_rows, column_rows, torch.from_numpy(negative)),
            hidden=hidden,
        )

    def known(self, anchors: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """All (i, j), as [2, count], where candidate j is anchor i's positive, its neighbour in
        the message graph, or itself.
        """
        store, kept = self._graph.edge_stores[self.relation], self.messages.kept(self.relation)
        found = [
            joined(*self._labels.all_positives, NO_MASK.kept, candidates, anchors)[::-1],
            store.joined(kept, anchors, candidates),
        ]
        if self.relation[0] == self.relation[2]:
            same = np.flatnonzero(np.isin(anchors, candidates))
            order = np.argsort(candidates)
            found.append(np.stack([same, order[np.searchsorted(candidates[order], anchors[same])]]))
        return np.concatenate(found, axis=1)

    def candidates(self) -> SeedSet:
        """Every node of the destination's type, on the same message graph."""
        name = self.relation[2]
        return NodeSeeds(self._graph, {name: np.arange(self._graph.num_nodes(name))}, self.messages)

    def digest(self) -> str:
        return digest_of({self.relation: self._anchors})


def _draw(lists: CSR, anchors: np.ndarray, most: int, key: np.uint64) -> _AnchorTargets:
    drawn = sample_neighbors(*lists, anchors, most, False, key, BufferPool())
    return _AnchorTargets(
        np.repeat(np.arange(len(anchors)), np.diff(drawn.indptr)), drawn.neighbors
    )
