"""Seeds that are edges."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from lightning_gnn.errors import InputError, check_choice
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation, Schema, TypeSchema
from lightning_gnn.kernels.cpu.bits import BitSet
from lightning_gnn.sampling.message_graph import MessageGraph, Positions
from lightning_gnn.tasks.edge_splits import Chosen, EdgeSplits
from lightning_gnn.tasks.exclusion import EdgeExcluder, check_hide
from lightning_gnn.tasks.seeds import Pairs, Seeds, features_of, labels_of, timed_outputs
from lightning_gnn.tasks.splitting import Splitting
from lightning_gnn.tasks.task import SeedSet, Step, Task, by_target, digest_of

Target = str | Relation | Sequence[str | Relation] | None


class EdgeSeeded(Task):
    """What edge and link tasks share."""

    _by_label: bool

    def __init__(
        self,
        target: Target = None,
        *,
        hide: Any = "pair",
        hold_out: bool = True,
        val_edges_at_test: bool = False,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        split: Mapping[str, Any] | None = None,
        fold: Sequence[int] | None = None,
    ) -> None:
        check_choice("hold_out", hold_out, (True, False))
        check_choice("val_edges_at_test", val_edges_at_test, (True, False))
        self.target, self.hide = target, check_hide(hide)
        self.hold_out, self.val_edges_at_test = bool(hold_out), bool(val_edges_at_test)
        given = {"train": train, "val": val, "test": test, "predict": predict}
        self._splitting = Splitting(given, split, fold)

    def targets(self, graph: Graph) -> list[Relation]:
        target = self.target if self.target is not None else self._splitting.named or None
        return target_relations(
            graph.schema, target, lambda edge: (self._by_label and edge.label) or edge.splits
        )

    def bind(self, graph: Graph, temporal: bool = False) -> Callable[[str], SeedSet]:
        excluder = EdgeExcluder(graph, targets := self.targets(graph), self.hide, temporal)
        splits = EdgeSplits(graph, targets, self._splitting, excluder, self._by_label)
        messages = cache(lambda *held_out: MessageGraph(graph, splits.held_out(*held_out)))

        def seeds(split: str) -> SeedSet:
            late = self.val_edges_at_test and split in ("test", "predict")
            held_out = ["val"] * (not late) + ["test"] + ["predict"] * (split == "predict")
            held_out = ["predict"] if split == "predict" and splits.is_unlabelled else held_out
            held_out *= self.hold_out
            hiding = excluder if split == "train" and not temporal else None  # the cut-off hides
            edges = EdgeSeeds(graph, splits.seeds(split), messages(*held_out), hiding, temporal)
            return self._finish(edges, split)

        return seeds

    def _finish(self, edges: "EdgeSeeds", split: str) -> SeedSet:
        return edges


class EdgeTask(EdgeSeeded):
    """Classify or regress existing edges.

    Args:
        target: The relation, or a list of them, whose seeds are then mixed in each batch.
            Defaults to the one that has labels.
        hide: What a training step's hops leave out of its targets: "pair" (every edge between
            the same two nodes, also in the reverse relation), "edge" or "none"; or each edge's
            reverse id; or a dict from a target to such ids or to its reverse relation.
        hold_out: False lets validation and test edges carry messages, which leaks them.
        val_edges_at_test: Let validation edges carry messages in testing and prediction.
        train, val, test, predict, split, fold: As for `NodeTask`, of edges. A relation without a
            split holds out 5% and 10% by hash. `predict` defaults to the test edges and the
            unlabelled ones.
    """

    _by_label = True


def target_relations(
    schema: Schema, target: Any, preferred: Callable[[TypeSchema], object] = bool
) -> list[Relation]:
    """Without a `target`, the one relation of the user's own that is `preferred`, or there is."""
    if target is not None:
        single = not isinstance(target, list | tuple) or not target
        triple = not single and len(target) == 3 and all(isinstance(n, str) for n in target)
        # Three names are a triple if they begin with a node type.
        single = single or (triple and target[0] in schema.nodes)
        return sorted({schema.relation(name) for name in ([target] if single else target)})
    by_pyg = {(dst, f"rev_{name}", src) for src, name, dst in schema.edges}
    own = [r for r, edge in schema.edges.items() if not edge.derived and r not in by_pyg]
    candidates = [relation for relation in own if preferred(schema.edges[relation])] or own
    if len(candidates) > 1:
        raise InputError(
            f"The task could be on any of {[relation[1] for relation in candidates]}. "
            "Choose with `target=`, or `task.target=` on the command line."
        )
    return candidates


class EdgeSeeds(SeedSet):
    def __init__(
        self,
        graph: Graph,
        chosen: dict[Relation, Chosen],
        messages: MessageGraph,
        excluder: EdgeExcluder | None,
        temporal: bool,
    ) -> None:
        self.graph, self.chosen, self.messages = graph, chosen, messages
        self._excluder, self._temporal = excluder, temporal

    def __len__(self) -> int:
        return sum(map(len, self.chosen.values()))

    def take(self, step: Step) -> Seeds:
        stores, mine = self.graph.edge_stores, self._positions(step.positions[step.mine])
        ids = {r: torch.from_numpy(stores[r].ids_at(positions)) for r, positions in mine.items()}
        ends = [end for r in mine for end in zip(r[::2], stores[r].ends(mine[r]))]
        when = [each for r in mine for each in self.times(r, mine[r], mine[r])]
        outputs, rows, times = timed_outputs(self.graph, ends, when)
        labels = labels_of(stores, ids)
        pairs = {
            r: Pairs(
                torch.stack(rows[2 * i : 2 * i + 2]),
                labels.get(r),
                torch.from_numpy(np.arange(len(ids[r]))),
            )
            for i, r in enumerate(mine)
        }
        features = features_of(stores, ids, step.float_dtype)
        return Seeds(ids, labels, outputs, features, pairs, hidden=self.hidden(step), times=times)

    def times(self, relation: Relation, *positions: np.ndarray) -> list[np.ndarray]:
        """Of each array of edges; of none unless sampling is temporal."""
        times = self.graph.edge_stores[relation].times if self._temporal else None
        return [] if times is None else [times[each] for each in positions]

    def hidden(self, step: Step) -> Positions:
        """For the targets of all ranks."""
        return self._excluder.hide(self._positions(step.positions)) if self._excluder else {}

    def digest(self) -> str:
        sets = {r: chosen.positions for r, chosen in self.chosen.items()}
        return digest_of({r: s.table if isinstance(s, BitSet) else s for r, s in sets.items()})

    def _positions(self, seeds: np.ndarray) -> Positions:
        return {r: self.chosen[r].positions[at] for r, _, at in by_target(self.chosen, seeds)}
