"""What node and edge tables share: features, labels, times, weights and splits."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from lightning_gnn.build.encoders import (
    Encoder,
    FeatureEncoder,
    SplitEncoder,
    TimeEncoder,
    WeightEncoder,
)
from lightning_gnn.build.labels import LabelEncoder
from lightning_gnn.build.sources import Chunk, Faults, read_chunks
from lightning_gnn.build.spec import TableSpec
from lightning_gnn.build.staging import Folder
from lightning_gnn.graph.schema import SPLITS, TypeSchema
from lightning_gnn.graph.splits import SplitRule, assign_splits
from lightning_gnn.graph.stores import is_labelled

_ROWS_AT_ONCE = 1 << 18


class Layout(NamedTuple):
    """Where a table's rows go: `rows[i]` is the row of the node or edge i, or -1 if it has none."""

    folder: Folder
    rows: np.ndarray


class Table:
    """One table of the spec, which is `survey`ed and then `write`s its attributes."""

    def __init__(self, name: str, spec: TableSpec, progress: bool) -> None:
        self.spec = spec
        self.faults = Faults()
        self.num_rows = 0
        self._name = name
        self._progress = progress
        self._features = {
            name: FeatureEncoder(name, columns, spec.dtype, self.faults)
            for name, columns in spec.features.items()
        }
        self._encoders: dict[str, Encoder] = {
            f"feature-{i}": encoder for i, encoder in enumerate(self._features.values())
        }
        self._label = None
        if spec.label:
            self._label = LabelEncoder(spec.label, spec.label_kind, spec.dtype, self.faults)
            self._encoders["label"] = self._label
        if spec.time:
            self._encoders["time"] = TimeEncoder((spec.time,), self.faults)
        if spec.weight:
            self._encoders["weight"] = WeightEncoder((spec.weight,), self.faults)
        if isinstance(spec.split, str):
            self._encoders["split"] = SplitEncoder((spec.split,), self.faults)
        self._columns = [name for encoder in self._encoders.values() for name in encoder.columns]

    def read(self, columns: Sequence[str], doing: str) -> Iterator[Chunk]:
        return read_chunks(self.spec, columns, f"{doing} {self._name}" if self._progress else None)

    def survey(self, id_columns: Sequence[str]) -> Iterator[Chunk]:
        """Check and count all rows. The caller takes the ids from each chunk."""
        for chunk in self.read([*id_columns, *self._columns], "Checking"):
            self.num_rows += chunk.size
            yield chunk
            for encoder in self._encoders.values():
                encoder.observe(chunk)
        self.faults.check(self.spec.place)
        for encoder in self._encoders.values():
            encoder.finish(self.spec.place)

    def write(
        self,
        layouts: Sequence[Layout],
        kept: np.ndarray,
        hashes: Callable[[], np.ndarray],
        scratch: Folder,
    ) -> TypeSchema:
        """Write the attributes once for each layout, all of which hold the same rows.

        `kept` marks the rows that are in the graph, and `hashes` gives each row's stable hash.
        """
        arrays = self._encode(scratch)
        codes = arrays.pop("split", None)
        if isinstance(self.spec.split, SplitRule):
            if self._label:
                kept = kept & is_labelled(torch.from_numpy(arrays["label"][:-1])).numpy()
            times = arrays["time"][:-1] if "time" in arrays else None
            codes = assign_splits(self.spec.place, self.spec.split, hashes(), times, kept)
        splits = {}
        for folder, rows in layouts:
            for name, array in arrays.items():
                out = folder.create(name, (len(rows), *array.shape[1:]), array.dtype)
                for start in range(0, len(rows), _ROWS_AT_ONCE):
                    part = slice(start, start + _ROWS_AT_ONCE)
                    np.take(array, rows[part], axis=0, out=out[part], mode="wrap")
            for i, encoder in enumerate(self._features.values()):
                if encoder.scale is not None:
                    folder.save(f"feature-{i}-scale", encoder.scale)
            if codes is not None:
                placed = codes[rows] if len(codes) else np.empty(len(rows), np.uint8)
                for code, name in enumerate(SPLITS):
                    ids = np.flatnonzero((placed == code) & (rows >= 0))
                    folder.save(name, ids)
                    splits[name] = len(ids)
        features = {name: encoder.schema for name, encoder in self._features.items()}
        label = self._label.schema if self._label else None
        return TypeSchema(len(layouts[0].rows), features, label, splits)

    def _encode(self, scratch: Folder) -> dict[str, np.ndarray]:
        """Each attribute in the table's order, with one blank row after it, which -1 selects."""
        arrays = {
            name: scratch.create(name, (self.num_rows + 1, *encoder.shape), encoder.dtype)
            for name, encoder in self._encoders.items()
        }
        if arrays:
            for chunk in self.read(self._columns, "Encoding"):
                for name, encoder in self._encoders.items():
                    arrays[name][chunk.rows] = encoder.encode(chunk)
        for i, feature in enumerate(self._features.values()):
            if feature.scale is not None:
                arrays[f"feature-{i}"][-1] = feature.quantize(np.zeros(feature.shape))
        if self._label:
            arrays["label"][-1] = -1 if self._label.schema.kind == "class" else np.nan
        return arrays
