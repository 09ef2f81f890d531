"""Seeds that are edges, to be told from pairs that are not."""

from typing import Any

import numpy as np
import torch

from lightning_gnn.errors import InputError
from lightning_gnn.kernels.cpu.draws import GOLDEN, mix
from lightning_gnn.tasks.edge import EdgeSeeded, EdgeSeeds, Target
from lightning_gnn.tasks.negatives import NegativeSampler, Positives, RandomNegatives, as_negatives
from lightning_gnn.tasks.seeds import Pairs, Seeds, features_of, timed_outputs
from lightning_gnn.tasks.task import SeedSet, Step, by_target


class LinkTask(EdgeSeeded):
    """Predict links. Each relation's pairs are its positives, in order, and then their negatives.

    Args:
        target: The relation, or a list of them. Defaults to the one that has a split.
        negatives: In training: how many uniform ones for each positive, or a `NegativeSampler`.
        eval_negatives: The same for validation and test. Prediction has none.
        **options: `hide`, `hold_out`, `val_edges_at_test` and the splits, as for `EdgeTask`.
    """

    _by_label = False

    def __init__(
        self,
        target: Target = None,
        *,
        negatives: int | NegativeSampler = 1,
        eval_negatives: int | NegativeSampler = 20,
        **options: Any,
    ) -> None:
        super().__init__(target, **options)
        self.negatives = as_negatives("negatives", negatives)
        self.eval_negatives = as_negatives("eval_negatives", eval_negatives)
        if getattr(self.eval_negatives, "shared", False):
            raise InputError(
                "eval_negatives cannot be shared, or a score would depend on the batch size."
            )

    def settings(self) -> str:
        return f"{super().settings()}, {self.negatives}, {self.eval_negatives}"

    def _finish(self, edges: EdgeSeeds, split: str) -> SeedSet:
        if split == "predict":
            return _LinkSeeds(edges, RandomNegatives(0), "test", [])
        samplers = {
            "train": self.negatives,
            "val": self.eval_negatives,
            "test": self.eval_negatives,
        }
        tabled = [name for name, sampler in samplers.items() if sampler._reads_table(name)]
        return _LinkSeeds(edges, samplers[split], split, tabled)


class _LinkSeeds(SeedSet):
    def __init__(
        self, edges: EdgeSeeds, negatives: NegativeSampler, split: str, tabled: list[str]
    ) -> None:
        self._edges, self._split, self.messages = edges, split, edges.messages
        drawn = {
            r: negatives if len(chosen) else RandomNegatives(0)
            for r, chosen in edges.chosen.items()
        }
        self._draws = {r: sampler._bind(edges, r, split, tabled) for r, sampler in drawn.items()}

    def __len__(self) -> int:
        return len(self._edges)

    def take(self, step: Step) -> Seeds:
        graph, chosen = self._edges.graph, self._edges.chosen
        ids, owners, ends, when = {}, {}, [], []
        for relation, places, at in by_target(chosen, step.positions[step.mine]):
            store, positions = graph.edge_stores[relation], chosen[relation].positions[at]
            src, dst = store.ends(positions)
            key = step.key("negatives", self._split, *relation)
            if self._split == "train":
                hashes = _extend(key, step.mine.start + places)
            else:
                hashes = _extend(_extend(key, src), dst)
            keys = (hashes >> np.uint64(1)).view(np.int64)
            tensors = torch.from_numpy(src), torch.from_numpy(dst), torch.from_numpy(keys)
            positives = Positives(graph, relation, self._split, *tensors, int(key) >> 1, at)
            of_others, others = self._draws[relation](positives)
            ids[relation] = torch.from_numpy(store.ids_at(positions))
            owners[relation] = torch.from_numpy(np.concatenate([np.arange(len(src)), of_others]))
            ends += [(relation[0], src), (relation[2], np.concatenate([dst, others]))]
            when += self._edges.times(relation, positions, positions[owners[relation].numpy()])
        outputs, rows, times = timed_outputs(graph, ends, when)
        pairs = {}
        for (relation, owner), src_rows, dst_rows in zip(owners.items(), rows[::2], rows[1::2]):
            labels = torch.from_numpy((np.arange(len(owner)) < len(src_rows)).astype(np.float32))
            pairs[relation] = Pairs(torch.stack([src_rows[owner], dst_rows]), labels, owner)
        features = features_of(graph.edge_stores, ids, step.floats)
        return Seeds(
            ids, {}, outputs, features, pairs, hidden=self._edges.hidden(step), times=times
        )

    def digest(self) -> str:
        return self._edges.digest()


def _extend(keys: Any, items: np.ndarray) -> np.ndarray:
    return mix(keys + GOLDEN * (items + 1).view(np.uint64))
