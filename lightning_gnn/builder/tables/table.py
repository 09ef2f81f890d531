"""What node and edge tables share: ids to look up, and attributes to encode."""

from collections.abc import Iterator, Sequence
from functools import reduce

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
from lightning_gnn.builder.storage.sorter import Fields, FieldTypes
from lightning_gnn.builder.tables.chunks import Chunk, RowErrors
from lightning_gnn.builder.tables.id_set import IdSet, check_ids
from lightning_gnn.builder.tables.spool import Spool
from lightning_gnn.graph.schema import TypeSchema
from lightning_gnn.graph.splits import NO_SPLIT, SplitRule, cut
from lightning_gnn.graph.stores import is_labelled
from lightning_gnn.kernels.cpu.rng import mix_all


class Table:
    """One table of the spec, with an encoder for each of its attributes.

    It is used in this order, and all steps but the last are collective:

    1. `load_all` fills its `spool`.
    2. `scan` checks every row.
    3. Once the ids have numbers, `learn` computes the split's cut-offs and the statistics.
    4. `attributes` encodes chunks.

    `key` is like "nodes.paper". `ends` pairs each id column with the ids of its node type, and
    `others` names further columns to read.
    """

    def __init__(
        self,
        key: str,
        spec: TableSpec,
        ends: Sequence[tuple[str, IdSet]],
        context: BuildContext,
        others: Sequence[str] = (),
    ) -> None:
        self.key = key
        self.spec = spec
        self.row_errors = RowErrors()
        self._ends = ends
        self._context = context
        options = context.options
        like = (options.encode_like or {}).get(key, {})
        table_name = key.partition(".")[2] or key  # "graphs" has no prefix
        self._splitter = options.splitters.get(table_name)
        self._features = {
            f"feature-{i}": FeatureEncoder(name, spec, self.row_errors, like)
            for i, name in enumerate(spec.features)
        }
        self.splits_blank_labels = False  # whether a rule has split a row with some labels blank
        self._label = LabelEncoder(spec, self.row_errors, like) if spec.label else None
        self._encoders: dict[str, Encoder] = dict(self._features)  # by the name of their array
        if self._label:
            self._encoders["label"] = self._label
        self._time = TimeEncoder(spec, self.row_errors) if spec.time else None
        if self._time:
            self._encoders["time"] = self._time
        if spec.weight:
            self._encoders["weight"] = WeightEncoder((spec.weight,), self.row_errors)
        if isinstance(spec.split, str) and not self._splitter:
            self._encoders["split"] = SplitEncoder((spec.split,), self.row_errors)
        self._last_keys: np.ndarray | None = None  # of training and validation, for an exact split
        self.id_columns = [column for column, _ in ends]
        value_columns = [*others, *self._columns_of(*self._encoders)]
        if self._splitter:
            value_columns += self._splitter.columns
        self.columns = list(dict.fromkeys([*self.id_columns, *value_columns]))
        only_ids = set(self.id_columns) - set(value_columns)
        reading = options.edge_reading if isinstance(spec, EdgeSpec) else options.node_reading
        self.spool = Spool(spec, self.columns, only_ids, reading, context)

    @property
    def has_split(self) -> bool:
        return bool(self.spec.split or self._splitter)

    @property
    def time_kind(self) -> str | None:
        """What its times count in, if that can be told. It is known after `scan`."""
        return self._time.kind if self._time else None

    @property
    def uses_encode_like(self) -> bool:
        return any(encoder.uses_encode_like for encoder in self._encoders.values())

    @property
    def field_types(self) -> FieldTypes:
        """The dtype and the row shape of each array that `attributes` gives."""
        types = {name: (encoder.dtype, encoder.shape) for name, encoder in self._encoders.items()}
        if self.has_split:
            types["split"] = (np.dtype(np.uint8), ())
        return types

    @property
    def fill_values(self) -> Fields:
        """Each array's value for a node that has no row."""
        values = {name: encoder.fill_value for name, encoder in self._encoders.items()}
        if self.has_split:
            values["split"] = np.array(NO_SPLIT)
        return values

    @property
    def scales(self) -> Fields:
        """The scales of the int8 features, by the name of their file."""
        return {
            f"{name}-scale": encoder.scale
            for name, encoder in self._features.items()
            if encoder.scale is not None
        }

    def schema(self, count: int, splits: dict[str, int]) -> TypeSchema:
        features = {
            name: encoder.schema
            for name, encoder in zip(self.spec.features, self._features.values())
        }
        label = self._label.schema if self._label else None
        return TypeSchema(count, features, label, splits)

    def chunks(self, step: str, columns: Sequence[str], row_bytes: int = 0) -> Iterator[Chunk]:
        """Yield the spool's chunks, with a progress bar that is named after `step`."""
        local_rows = self.spool.num_rows // self._context.hosts.size
        with self._context.progress_bar(f"{step} {self.key}", local_rows) as bar:
            for chunk in self.spool.chunks(columns, row_bytes):
                yield chunk
                bar.update(chunk.size)

    def check(self) -> None:
        """Raise if any machine has found a bad row. This is collective."""
        all_errors = RowErrors()
        for errors in self._context.hosts.gather(self.row_errors.found):
            all_errors.found += errors
        all_errors.check(self.spec.place)

    def scan(self, more_ids: Sequence[str] = ()) -> None:
        """Check every row, and show it to the encoders. `more_ids` are further columns of ids."""
        for chunk in self.chunks("Checking", self.columns):
            for column in dict.fromkeys([*self.id_columns, *more_ids]):
                check_ids(chunk, column, self.row_errors)
            for encoder in self._encoders.values():
                encoder.observe(chunk)
        self.check()
        hosts = self._context.hosts
        for rank, encoders in enumerate(hosts.gather(self._encoders)):
            if rank != hosts.rank:
                for name, encoder in encoders.items():
                    self._encoders[name].merge(encoder)
        for encoder in self._encoders.values():
            encoder.finish(self.spec.place)

    def learn(self) -> None:
        """Compute the split's cut-offs, and then the features' statistics, which depend on them."""
        rule = self.spec.split
        if isinstance(rule, SplitRule) and not rule.is_local and not self._splitter:
            self._last_keys = last_keys(
                self.spec.place, rule, self._all_split_keys(rule), self._context
            )
        training = None if self._context.options.inference else self.training
        passes = ColumnPasses(self.spool.chunks, training, self._context.hosts)
        for encoder in self._features.values():
            encoder.learn(self.spec.place, passes)

    def find(self, chunk: Chunk) -> list[np.ndarray]:
        """Return the node numbers for each id column, with -1 for an unknown id."""
        return [ids.find(chunk.columns[column]) for column, ids in self._ends]

    def attributes(self, chunk: Chunk, numbers: list[np.ndarray]) -> Fields:
        """Encode a chunk's attributes. `numbers` is what `find` returns for it."""
        fields = {name: e.encode(chunk) for name, e in self._encoders.items() if name != "split"}
        if self.has_split:
            fields["split"] = self._split_codes(chunk, numbers)
        return fields

    def training(self, columns: Sequence[str]) -> Iterator[tuple[Chunk, np.ndarray]]:
        """Yield each chunk with a mask of its training rows. Without a split, all rows train."""
        for chunk in self._chunks_for_split(columns):
            numbers = self.find(chunk)
            is_training = known_rows(numbers)
            if self.has_split:
                is_training &= self._split_codes(chunk, numbers) == 0
            yield chunk, is_training

    def _chunks_for_split(self, columns: Sequence[str]) -> Iterator[Chunk]:
        """Return chunks with `columns` and with all columns that decide a row's split."""
        if self._splitter:
            split_columns = self._splitter.columns
        else:
            split_columns = self._columns_of("split", "label", "time")
        row_bytes = 64
        if self._label:
            row_bytes += 8 * int(np.prod(self._label.shape))
        return self.spool.chunks([*self.id_columns, *split_columns, *columns], row_bytes)

    def _split_codes(self, chunk: Chunk, numbers: list[np.ndarray]) -> np.ndarray:
        rule = self.spec.split
        if self._splitter:
            rows = {column: chunk.columns[column] for column in self._splitter.columns}
            for (column, ids), found in zip(self._ends, numbers):
                rows[column or "id"] = ids.take(found.clip(0))
            return by_splitter(self._splitter, rows, chunk.size)
        if not isinstance(rule, SplitRule):
            return self._encoders["split"].encode(chunk)
        keys, kept = self._split_keys(rule, chunk, numbers)
        codes = rule.by_hash(keys) if self._last_keys is None else cut(keys, self._last_keys)
        return np.where(kept, codes, np.uint8(NO_SPLIT))

    def _all_split_keys(self, rule: SplitRule) -> Iterator[np.ndarray]:
        for chunk in self._chunks_for_split([]):
            keys, kept = self._split_keys(rule, chunk, self.find(chunk))
            yield keys[kept]

    def _split_keys(
        self, rule: SplitRule, chunk: Chunk, numbers: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's key under `rule`, and a mask of the rows that get a split.

        Those are the rows whose ids are known and, if the table has a label, that are labelled.
        """
        hashes = [ids.hashes[found] for (_, ids), found in zip(self._ends, numbers)]
        keys = hashes[0] if len(hashes) == 1 else mix_all(hashes[0] + hashes[1])  # as `pair_hashes`
        kept = known_rows(numbers)
        if self._label:
            labels = self._label.encode(chunk)
            kept &= is_labelled(torch.from_numpy(labels)).numpy()
            if labels.ndim > 1 and np.isnan(labels[kept]).any():
                self.splits_blank_labels = True
        times = self._encoders["time"].encode(chunk) if rule.by == "time" else None
        if not rule.is_local:
            keys = rule.keys(keys, times)
        return keys, kept

    def _columns_of(self, *names: str) -> list[str]:
        columns: list[str] = []
        for name in names:
            if name in self._encoders:
                columns += self._encoders[name].columns
        return columns


def known_rows(numbers: list[np.ndarray]) -> np.ndarray:
    """Return a mask of the rows in which `Table.find` has found every id."""
    return reduce(np.logical_and, (found >= 0 for found in numbers))
