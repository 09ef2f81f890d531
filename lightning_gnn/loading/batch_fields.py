"""The attributes that a task brings to its batches."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_gnn.errors import InputError
from lightning_gnn.features.frame import Frame
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import Relation
from lightning_gnn.kernels.eager import eager_members
from lightning_gnn.loading.segments import reduce_rows
from lightning_gnn.sampling.typed_rows import ByRelation, ByTarget, ByType, H, like, typed_rows
from lightning_gnn.tasks.seeds import Candidates, Seeds

_PAIR_TASKS = "an edge, link or anchor task"


@eager_members
class TaskFields:
    """Makes each of `Seeds.fields` an attribute. Those of the built-in tasks are declared, for
    their types and their docs; a task of the user's own may fill them too.
    """

    graph: Graph
    typed: Seeds

    def __getattr__(self, name: str) -> Any:
        # Python comes here for what it has not found, even while a copy is still empty.
        seeds = vars(self).get("typed")
        if seeds is None or name not in seeds.fields:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        value = seeds.fields[name]
        if isinstance(value, dict) and value.keys() == seeds.ids.keys():
            return self._by_target(value)
        return value

    @property
    def seed_features(self) -> ByTarget[Frame]:
        """In an edge, link or graph task: the seeds' own features, by name."""
        return self._by_target(self._field("seed_features", "an edge, link or graph task"))

    @property
    def pairs(self) -> ByRelation[Tensor]:
        """Rows of `outputs`, sources over destinations: int64 [2, pairs], by target relation."""
        return self._unwrapped(self._field("pairs", _PAIR_TASKS))

    @property
    def pair_labels(self) -> ByRelation[Tensor | None]:
        """An edge task's labels. Otherwise 1.0 for the positives, which lead, and then 0.0."""
        return self._unwrapped(self._field("pair_labels", _PAIR_TASKS))

    @property
    def pair_seed(self) -> ByRelation[Tensor]:
        """For each pair, the position of its seed in `seeds`."""
        return self._unwrapped(self._field("pair_seed", _PAIR_TASKS))

    @property
    def pooled(self) -> ByRelation[bool]:
        """In a link task: whether each positive is to be ranked against all of the split's
        negatives, and not only its own.
        """
        return self._unwrapped(self._field("pooled", _PAIR_TASKS))

    @property
    def candidates(self) -> Candidates:
        """In an anchor task: the candidates that the anchors are scored against."""
        return self._field("candidates", "an anchor task")

    @property
    def graph_index(self) -> ByType[Tensor]:
        """In a graph task: for each row of `outputs`, the position of its graph in `seeds`."""
        return self._unwrapped(self._field("graph_index", "a graph task"))

    def pool(self, rows: H, reduce: str = "mean") -> H:
        """In a graph task: reduce the nodes' rows to one for each small graph.

        Args:
            rows: The result of `outputs`.
            reduce: "mean", "sum" or "max".

        Returns:
            A row for each seed, with zeros for an empty graph.
        """
        index: dict[str, Tensor] = self._field("graph_index", "a graph task")
        counts = {name: len(graphs) for name, graphs in index.items()}
        pooled = {
            name: reduce_rows(values, index[name], len(self.typed), reduce)
            for name, values in typed_rows("batch.pool", rows, counts).items()
        }
        return like(rows, pooled)

    def by_seed(self, values: H, reduce: str = "mean") -> H:
        """In a task with pairs: reduce their values to one row for each seed, as `mean` takes.

        Args:
            values: A leading row for each pair. By relation, like `pairs`.
            reduce: "mean", "sum" or "max".

        Returns:
            A row for each seed.
        """
        pair_seed: dict[Relation, Tensor] = self._field("pair_seed", _PAIR_TASKS)
        by_relation: Any = values
        if not isinstance(values, Mapping):
            by_relation = dict.fromkeys(pair_seed, values)
        reduced = {}
        for relation, rows in by_relation.items():
            if relation not in pair_seed or rows.shape[:1] != pair_seed[relation].shape:
                expected = {r: len(seeds) for r, seeds in pair_seed.items()}
                raise InputError(
                    f"batch.by_seed takes a row for each pair, {expected}, not the shape "
                    f"{tuple(rows.shape)} for {relation}."
                )
            # The seeds are the relation's edges, or else its sources.
            target = relation if relation in self.typed.ids else relation[0]
            count = len(self.typed.ids[target])
            reduced[relation] = reduce_rows(rows, pair_seed[relation], count, reduce)
        return like(values, reduced)

    def _unwrapped(self, value: Any) -> Any:
        """A task of the user's own may have given a plain tensor."""
        return self.graph.schema.unwrap(value) if isinstance(value, dict) else value

    def _field(self, name: str, task: str) -> Any:
        if name not in self.typed.fields:
            raise InputError(f"This batch has no {name}: those come with {task}. Set `task`.")
        return self.typed.fields[name]

    def _by_target(self, values: Mapping[Any, Any]) -> Any:
        is_single = self.typed.single_target or self.graph.schema.is_homogeneous
        if is_single and len(self.typed.ids) == 1:
            return next(iter(values.values()))
        return dict(values)
