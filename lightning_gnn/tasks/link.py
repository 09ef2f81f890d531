"""Seeds that are edges, to be told from pairs that are not."""

from typing import Any

import numpy as np
import torch

from lightning_gnn.errors import InputError
from lightning_gnn.kernels.cpu.rng import GOLDEN, mix
from lightning_gnn.tasks.edge import EdgeSeeded, EdgeSeeds, Target
from lightning_gnn.tasks.negatives import (
    GivenNegatives,
    NegativeSampler,
    Pool,
    Positives,
    RandomNegatives,
    as_negatives,
)
from lightning_gnn.tasks.seeds import Pairs, Seeds, features_of, timed_outputs
from lightning_gnn.tasks.task import SeedSet, Step, by_target


class LinkTask(EdgeSeeded):
    """Predict links. Each relation's pairs are its positives, in order, and then their negatives.

    Args:
        target: The relation, or a list of them. Defaults to the one that has a split.
        negatives: In training: how many uniform ones for each positive, or a `NegativeSampler`.
        eval_negatives: The same for validation and test. Defaults to the dataset's own, or else
            to 20. Prediction has none.
        **options: `hide`, `hold_out`, `val_edges_at_test` and the splits, as for `EdgeTask`.
    """

    _by_label = False

    def __init__(
        self,
        target: Target = None,
        *,
        negatives: int | NegativeSampler = 1,
        eval_negatives: int | NegativeSampler | None = None,
        **options: Any,
    ) -> None:
        super().__init__(target, **options)
        self.negatives = as_negatives("negatives", negatives)
        self._prefers_stored = eval_negatives is None
        self.eval_negatives = as_negatives(
            "eval_negatives", 20 if eval_negatives is None else eval_negatives
        )
        if getattr(self.eval_negatives, "shared", False):
            raise InputError(
                "eval_negatives cannot be shared, or a score would depend on the batch size."
            )

    def settings(self) -> str:
        return f"{super().settings()}, {self.negatives}, {self.eval_negatives}"

    def _finish(self, edges: EdgeSeeds, split: str) -> SeedSet:
        if split == "predict":
            return _LinkSeeds(edges, RandomNegatives(0), "test", [], False)
        samplers = {
            "train": self.negatives,
            "val": self.eval_negatives,
            "test": self.eval_negatives,
        }
        tabled = [name for name, sampler in samplers.items() if sampler._reads_table(name)]
        return _LinkSeeds(edges, samplers[split], split, tabled, self._prefers_stored)


class _LinkSeeds(SeedSet):
    def __init__(
        self,
        edges: EdgeSeeds,
        negatives: NegativeSampler,
        split: str,
        tabled: list[str],
        prefer_stored: bool,
    ) -> None:
        self._edges, self._split, self.messages = edges, split, edges.messages
        self._draws = {}
        for relation, chosen in edges.chosen.items():
            stored = {f"{split}_negatives", f"{split}_pool"} & set(
                edges.graph.schema.edges[relation].label_edges
            )
            sampler = GivenNegatives() if stored and prefer_stored else negatives
            sampler = sampler if len(chosen) else RandomNegatives(0)
            self._draws[relation] = sampler._bind(edges, relation, split, tabled)
        self._pooled = frozenset(r for r, draw in self._draws.items() if isinstance(draw, Pool))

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
            of_others, others, *own_sources = self._draws[relation](positives)
            ids[relation] = torch.from_numpy(store.ids_at(positions))
            owners[relation] = torch.from_numpy(np.concatenate([np.arange(len(src)), of_others]))
            ends += [(relation[0], np.concatenate([src, *own_sources]))]
            ends += [(relation[2], np.concatenate([dst, others]))]
            of_pairs = positions[owners[relation].numpy()]
            when += self._edges.times(relation, of_pairs if own_sources else positions, of_pairs)
        outputs, rows, times = timed_outputs(graph, ends, when)
        pairs = {}
        for (relation, owner), src_rows, dst_rows in zip(owners.items(), rows[::2], rows[1::2]):
            labels = torch.from_numpy((np.arange(len(owner)) < len(ids[relation])).astype("f4"))
            src_rows = src_rows if len(src_rows) == len(owner) else src_rows[owner]
            pairs[relation] = Pairs(torch.stack([src_rows, dst_rows]), labels, owner)
        features = features_of(graph.edge_stores, ids, step.float_dtype)
        return Seeds(
            ids,
            {},
            outputs,
            features,
            pairs,
            hidden=self._edges.hidden(step),
            times=times,
            pooled=self._pooled,
        )

    def digest(self) -> str:
        return self._edges.digest()


def _extend(keys: Any, items: np.ndarray) -> np.ndarray:
    return mix(keys + GOLDEN * (items + 1).view(np.uint64))
