"""What node and edge tables share: ids to look up, and attributes to encode."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from lightning_gnn.builder.context import BuildContext
from lightning_gnn.builder.encoders.base import Encoder, WeightEncoder
from lightning_gnn.builder.encoders.features import FeatureEncoder
from lightning_gnn.builder.encoders.labels import LabelEncoder
from lightning_gnn.builder.encoders.recipes import ColumnPasses
from lightning_gnn.builder.encoders.splits import SplitEncoder, by_splitter, last_keys
from lightning_gnn.builder.encoders.times import TimeEncoder
from lightning_gnn.builder.spec.fields import EdgeSpec, TableSpec
from lightning_gnn.builder.storage.sorter import Fields, Kinds
from lightning_gnn.builder.tables.chunks import Chunk, RowErrors
from lightning_gnn.builder.tables.id_set import IdSet, check_ids
from lightning_gnn.builder.tables.spool import Spool
from lightning_gnn.graph.schema import TypeSchema
from lightning_gnn.graph.splits import NO_SPLIT, SplitRule, cut
from lightning_gnn.graph.stores import is_labelled
from lightning_gnn.kernels.cpu.rng import mix_all


class Table:
    """One table of the spec. Once its `spool` is loaded it is `survey`ed; once its ids have
    numbers it `learn`s; and then it gives `attributes`. All but the last are collective.

    `key` is like "nodes.paper". `ends` are its id columns, each with its type's ids.
    """

    def __init__(
        self,
        key: str,
        spec: TableSpec,
        ends: Sequence[tuple[str, IdSet]],
        context: BuildContext,
        others: Sequence[str] = (),
    ) -> None:
        self.key, self.spec, self.row_errors = key, spec, RowErrors()
        self._ends, self._context, options = ends, context, context.options
        like = (options.like or {}).get(key, {})
        self._splitter = options.splitters.get(key.partition(".")[2] or key)
        self._encoders: dict[str, Any] = {
            f"feature-{i}": FeatureEncoder(name, spec, self.row_errors, like)
            for i, name in enumerate(spec.features)
        }
        if spec.label:
            self._encoders["label"] = LabelEncoder(spec, self.row_errors, like)
        if spec.time:
            self._encoders["time"] = TimeEncoder(spec.time, spec.time_format, self.row_errors)
        if spec.weight:
            self._encoders["weight"] = WeightEncoder((spec.weight,), self.row_errors)
        if isinstance(spec.split, str) and not self._splitter:
            self._encoders["split"] = SplitEncoder((spec.split,), self.row_errors)
        self._lasts: np.ndarray | None = None
        self.id_columns = [column for column, _ in ends]
        rest = [*others, *self._columns_of(*self._encoders)]
        rest += self._splitter.columns if self._splitter else []
        self.columns = list(dict.fromkeys([*self.id_columns, *rest]))
        reading = options.edge_reading if isinstance(spec, EdgeSpec) else options.node_reading
        self.spool = Spool(spec, self.columns, set(self.id_columns) - set(rest), reading, context)

    @property
    def has_split(self) -> bool:
        return bool(self.spec.split or self._splitter)

    @property
    def is_borrowed(self) -> bool:
        return any(encoder.is_borrowed for encoder in self._encoders.values())

    @property
    def kinds(self) -> Kinds:
        kinds = {name: (encoder.dtype, encoder.shape) for name, encoder in self._encoders.items()}
        return kinds | ({"split": (np.dtype(np.uint8), ())} if self.has_split else {})

    @property
    def blanks(self) -> Fields:
        blanks = {name: encoder.blank for name, encoder in self._encoders.items()}
        return blanks | ({"split": np.array(NO_SPLIT)} if self.has_split else {})

    @property
    def scales(self) -> Fields:
        scales = {name: getattr(e, "scale", None) for name, e in self._encoders.items()}
        return {f"{name}-scale": scale for name, scale in scales.items() if scale is not None}

    def schema(self, count: int, splits: dict[str, int]) -> TypeSchema:
        features = {
            n: self._encoders[f"feature-{i}"].schema for i, n in enumerate(self.spec.features)
        }
        label = self._encoders["label"].schema if self.spec.label else None
        return TypeSchema(count, features, label, splits)

    def chunks(self, doing: str, columns: Sequence[str], row_bytes: int = 0) -> Iterator[Chunk]:
        with self._context.bar(
            f"{doing} {self.key}", self.spool.num_rows // self._context.hosts.size
        ) as bar:
            for chunk in self.spool.chunks(columns, row_bytes):
                yield chunk
                bar.update(chunk.size)

    def check(self) -> None:
        """Collective. Raise if any machine has found a fault."""
        everyone = RowErrors()
        everyone.found = [
            f for theirs in self._context.hosts.gather(self.row_errors.found) for f in theirs
        ]
        everyone.check(self.spec.place)

    def survey(self, more_ids: Sequence[str] = ()) -> None:
        for chunk in self.chunks("Checking", self.columns):
            for column in dict.fromkeys([*self.id_columns, *more_ids]):
                check_ids(chunk, column, self.row_errors)
            for encoder in self._encoders.values():
                encoder.observe(chunk)
        self.check()
        for rank, theirs in enumerate(self._context.hosts.gather(self._encoders)):
            for name in theirs if rank != self._context.hosts.rank else ():
                self._encoders[name].absorb(theirs[name])
        for encoder in self._encoders.values():
            encoder.finish(self.spec.place)

    def learn(self) -> None:
        rule = self.spec.split
        if isinstance(rule, SplitRule) and not rule.is_local and not self._splitter:
            parts = (self._keys(rule, c, self.find(c)) for c in self._for_splits([]))
            self._lasts = last_keys(
                self.spec.place, rule, (k[kept] for k, kept in parts), self._context
            )
        training = None if self._context.options.inference else self.training
        for encoder in self._encoders.values():
            if isinstance(encoder, FeatureEncoder):
                encoder.learn(
                    self.spec.place, ColumnPasses(self.spool.chunks, training, self._context.hosts)
                )

    def find(self, chunk: Chunk) -> list[np.ndarray]:
        """The number of each row's node or ends, -1 where unknown."""
        return [ids.find(chunk.columns[column]) for column, ids in self._ends]

    def attributes(self, chunk: Chunk, numbers: list[np.ndarray]) -> Fields:
        fields = {name: e.encode(chunk) for name, e in self._encoders.items() if name != "split"}
        return fields | ({"split": self._splits(chunk, numbers)} if self.has_split else {})

    def training(self, columns: Sequence[str]) -> Iterator[tuple[Chunk, np.ndarray]]:
        """With a mark on the rows of the training split, or on all where there is no split."""
        for chunk in self._for_splits(columns):
            kept = known(numbers := self.find(chunk))
            yield chunk, kept & (self._splits(chunk, numbers) == 0) if self.has_split else kept

    def _for_splits(self, columns: Sequence[str]) -> Iterator[Chunk]:
        more = (
            self._splitter.columns if self._splitter else self._columns_of("split", "label", "time")
        )
        return self.spool.chunks([*self.id_columns, *more, *columns], self._row_bytes("label"))

    def _splits(self, chunk: Chunk, numbers: list[np.ndarray]) -> np.ndarray:
        rule = self.spec.split
        if self._splitter:
            rows = {column: chunk.columns[column] for column in self._splitter.columns}
            for (column, ids), found in zip(self._ends, numbers):
                rows[column or "id"] = ids.take(found.clip(0))
            return by_splitter(self._splitter, rows, chunk.size)
        if not isinstance(rule, SplitRule):
            return self._encoders["split"].encode(chunk)
        keys, kept = self._keys(rule, chunk, numbers)
        codes = rule.by_hash(keys) if self._lasts is None else cut(keys, self._lasts)
        return np.where(kept, codes, np.uint8(NO_SPLIT))

    def _keys(
        self, rule: SplitRule, chunk: Chunk, numbers: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """What the rule goes by, and which rows it splits: those in the graph that are labelled."""
        hashes = [ids.hashes[found] for (_, ids), found in zip(self._ends, numbers)]
        keys = hashes[0] if len(hashes) == 1 else mix_all(hashes[0] + hashes[1])  # as `pair_hashes`
        kept = known(numbers)
        if self.spec.label:
            kept &= is_labelled(torch.from_numpy(self._encoders["label"].encode(chunk))).numpy()
        times = self._encoders["time"].encode(chunk) if rule.by == "time" else None
        return keys if rule.is_local else rule.keys(keys, times), kept

    def _columns_of(self, *names: str) -> list[str]:
        return [c for name in names if name in self._encoders for c in self._encoders[name].columns]

    def _row_bytes(self, name: str) -> int:
        encoder: Encoder | None = self._encoders.get(name)
        return 64 + (8 * int(np.prod(encoder.shape)) if encoder else 0)


def known(numbers: list[np.ndarray]) -> np.ndarray:
    return reduce(np.logical_and, (found >= 0 for found in numbers))
