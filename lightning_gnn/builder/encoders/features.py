"""Joining columns into a feature."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lightning_gnn.builder import limits
from lightning_gnn.builder.encoders.base import Encoder
from lightning_gnn.builder.encoders.recipes import Categories, ColumnPasses, Plain, Scaled
from lightning_gnn.builder.spec.fields import Recipe, TableSpec
from lightning_gnn.builder.tables.chunks import Chunk, RowErrors
from lightning_gnn.errors import InputError
from lightning_gnn.graph.schema import FeatureSchema

_EXACT_IN_FLOAT32 = 2**24


class FeatureEncoder(Encoder):
    """Never rounds an integer unless `dtype` asks for it. It must `learn` before it encodes."""

    def __init__(
        self, name: str, spec: TableSpec, row_errors: RowErrors, like: Mapping[str, Any]
    ) -> None:
        super().__init__(spec.features[name], row_errors)
        self._name, self._cast, self._stored = name, spec.dtype, ""
        self._parts: list[Plain] = []
        for column in self.columns:
            recipe = spec.recipes.get(name, {}).get(column, Recipe())
            kind = Categories if recipe.categorical else Plain if recipe == Recipe() else Scaled
            known = like.get(f"feature {name}", {}).get(column)
            self._parts.append(kind(column, recipe, row_errors, known))
        self.is_borrowed = any(part.known for part in self._parts)
        self.scale: np.ndarray | None = None  # for int8: factors over offsets

    @property
    def schema(self) -> FeatureSchema:
        recipes = {part.name: part.learned for part in self._parts if part.learned}
        return FeatureSchema(self.shape, self._stored or self.dtype.name, self.columns, recipes)

    @property
    def blank(self) -> Any:
        return 0 if self.scale is None else self._quantize(np.zeros(self.shape))

    def observe(self, chunk: Chunk) -> None:
        for part in self._parts:
            part.observe(chunk)

    def absorb(self, other: Any) -> None:
        for part, theirs in zip(self._parts, other._parts):
            part.absorb(theirs)

    def learn(self, place: str, passes: ColumnPasses) -> None:
        """Collective."""
        for part in self._parts:
            part.learn(place, passes)
        self.shape = (sum(part.width for part in self._parts),)
        if self.shape[0] > limits.FEATURE_WIDTH:
            raise InputError(
                f"{place}: the feature {self._name!r} would have {self.shape[0]:,} numbers a row, "
                f"over the limit of {limits.FEATURE_WIDTH:,}. Leave out columns."
            )
        self._choose_dtype(place)
        if self._stored == "int8":
            least, greatest = self._range(passes)
            self.scale = np.stack([(greatest - least) / 254, (greatest + least) / 2]).astype("f4")

    def encode(self, chunk: Chunk) -> np.ndarray:
        kind = {"int8": np.float64, "bfloat16": np.float32}.get(self._stored, self.dtype)
        rows = self._joined(chunk, kind)
        if self._stored == "bfloat16":
            return torch.tensor(rows).bfloat16().view(torch.int16).numpy()
        return rows if self.scale is None else self._quantize(rows)

    def _joined(self, chunk: Chunk, kind: Any) -> np.ndarray:
        parts = [part.read(chunk).astype(kind, copy=False) for part in self._parts]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def _choose_dtype(self, place: str) -> None:
        low, high = min(p.range[0] for p in self._parts), max(p.range[1] for p in self._parts)
        inexact = [p for p in self._parts if p.is_integer and _extent(p) > _EXACT_IN_FLOAT32]
        # "x" goes into a model, so it is floating wherever that loses nothing or was asked for.
        floating = self._name == "x" and (self._cast or not inexact)
        if all(p.is_integer for p in self._parts) and not floating and (low >= 0 or high < 2**63):
            self.dtype = np.dtype(np.int64 if high < 2**63 else np.uint64)
            return
        if inexact and not self._cast:
            raise InputError(
                f"{place}: column {inexact[0].name!r} has integers as large as "
                f"{_extent(inexact[0])}, which the float32 feature {self._name!r} would round. "
                "Standardise it, make it a feature of its own, or ask for the cast with `dtype`."
            )
        self._stored = self._cast or "float32"
        self.dtype = np.dtype(np.int16 if self._stored == "bfloat16" else self._stored)  # its bits
        widened = torch.float32 if self._stored == "int8" else getattr(torch, self._stored)
        for part in self._parts:
            if _extent(part) > torch.finfo(widened).max:
                raise InputError(
                    f"{place}: column {part.name!r} has values as large as {_extent(part)}, which "
                    f"overflow {self._stored}. Scale them, or choose a wider `dtype`."
                )

    def _range(self, passes: ColumnPasses) -> tuple[np.ndarray, np.ndarray]:
        found = np.empty((0, *self.shape))
        for chunk in passes.every(self.columns, 8 * self.shape[0]):
            rows = np.concatenate([found, self._joined(chunk, np.float64)])
            found = np.stack([rows.min(0), rows.max(0)])
        found = np.concatenate(passes.hosts.gather(found))
        return (found.min(0), found.max(0)) if len(found) else (np.zeros(self.shape),) * 2

    def _quantize(self, rows: np.ndarray) -> np.ndarray:
        assert self.scale is not None
        factor, offset = self.scale
        return (
            np.rint((rows - offset) / np.where(factor, factor, 1)).clip(-127, 127).astype(np.int8)
        )


def _extent(part: Plain) -> float:
    return max(part.range[1], -part.range[0])
