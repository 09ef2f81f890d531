"""Checking and describing the features, labels and times that a user gives as tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_gnn.errors import InputError, size_text
from lightning_gnn.features.column import Column
from lightning_gnn.features.frame import Frame
from lightning_gnn.features.store import FeatureStore
from lightning_gnn.graph.schema import (
    FeatureSchema,
    LabelSchema,
    TypeSchema,
)
from lightning_gnn.graph.sparse import entries_of, is_sparse_matrix
from lightning_gnn.graph.stores import (
    EdgeStore,
    Store,
    as_integers,
)
from lightning_gnn.kernels.device import host_bytes

_MAX_CLASSES = 1 << 24


def as_features(place: str, given: Mapping[str, Any], count: int) -> Frame:
    """The user's tensors, columns and stores, checked."""
    columns = {}
    for name, value in unread(given).items():
        if isinstance(value, Column):
            # A whole column that has to be decoded or fetched stays as it is stored.
            is_whole = value.is_lazy and value.index is None and value.device.type == "cpu"
            value = value.to() if is_whole and not value.is_direct else value.read()
        if not isinstance(value, Column | FeatureStore):
            value = as_finite(f"Feature {name!r} {place}", value, count)
        elif len(value) != count:
            raise InputError(f"Feature {name!r} {place} has {len(value):,} rows, not {count:,}.")
        columns[name] = value
    return Frame(columns, count)


def describe_features(features: Frame) -> dict[str, FeatureSchema]:
    return {
        name: FeatureSchema(column.scheme.shape, str(column.storage.dtype).removeprefix("torch."))
        for name, column in features.columns.items()
    }


def unread(features: Mapping[str, Any]) -> Mapping[str, Any]:
    """The values of `features`, without reading them if it is a `Frame`."""
    return features.columns if isinstance(features, Frame) else features


def as_dense(place: str, value: Any) -> Any:
    """A sparse matrix as a dense tensor. Anything else is returned as it is."""
    if not is_sparse_matrix(value):
        return value
    entries = entries_of(place, value)
    num_rows, num_columns = entries.shape
    size = num_rows * num_columns * entries.values.element_size()
    if size > host_bytes():
        raise InputError(
            f"{place} is sparse, and takes {size_text(size)} when dense, which is more than this "
            "machine's memory. Give one PyG `Data` to `build_dataset`, which keeps it on disk."
        )
    (dense,) = entries.dense_parts(max(num_rows, 1))
    return dense


def as_rows(place: str, value: Any, count: int) -> Tensor:
    value = as_dense(place, value)
    try:
        rows = torch.as_tensor(value).detach().cpu().to_dense()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{place} must be a tensor of numbers: {error}") from None
    if rows.dim() == 0 or len(rows) != count:
        raise InputError(f"{place} has shape {tuple(rows.shape)}, but needs {count:,} rows.")
    return rows.contiguous()


def as_finite(place: str, value: Any, count: int) -> Tensor:
    rows = as_rows(place, value, count)
    if (
        rows.is_floating_point()
        and rows.numel()
        and not torch.stack(rows.aminmax()).isfinite().all()
    ):
        bad = (~rows.isfinite()).reshape(count, -1).any(1).nonzero()
        raise InputError(
            f"{place} has NaN or infinite values in {len(bad):,} row(s), for example row "
            f"{int(bad[0])}. Find where they come from, or fill them in with a value that "
            "suits the column, such as its mean."
        )
    return rows


def as_times(place: str, value: Any, count: int) -> Tensor | None:
    if value is None:
        return None
    if torch.as_tensor(value).is_floating_point() and len(value):
        raise InputError(f"{place} must be whole numbers. Scale them to a finer unit, and round.")
    return as_rows(place, as_integers(place, value), count).long()


def as_labels(place: str, value: Any, count: int) -> Tensor:
    """Encode labels as `LabelSchema` describes."""
    label = as_rows(place, value, count)
    if label.dim() > 2:
        raise InputError(f"{place} has shape {tuple(label.shape)}. Give [rows] or [rows, k].")
    if label.is_floating_point():
        return label
    if label.dim() == 1 or label.shape[1] == 1:
        label = label.reshape(count).long()
        if count and label.max() >= _MAX_CLASSES:
            raise InputError(
                f"{place} has the class {int(label.max())}. Number the classes from 0, as "
                "`torch.unique(return_inverse=True)` does. If these are quantities, give floats."
            )
        return label
    if not _is_binary(label):
        raise InputError(
            f"{place} is a matrix of integers other than 0 and 1. For multi-label "
            "classification, give floats: 0, 1, and NaN for a blank. For regression, give floats "
            "too; for classes, one column."
        )
    return label.float()


def _is_binary(label: Tensor) -> bool:
    return bool(((label == 0) | (label == 1) | label.isnan()).all())


def describe(store: Store, count: int) -> TypeSchema:
    features = describe_features(store.features)
    label = None if store.label is None else _describe_label(store.label)
    splits = {name: len(ids) for name, ids in store.splits.items()}
    label_edges = store.label_edges if isinstance(store, EdgeStore) else {}
    pairs = {name: len(table.indices) for name, table in label_edges.items()}
    return TypeSchema(count, features, label, splits, label_edges=pairs)


def _describe_label(label: Tensor) -> LabelSchema:
    if not label.is_floating_point():
        size = max(int(label.max()) + 1, 0) if len(label) else 0
        return LabelSchema("class", size, tuple(range(size)))
    size = label.shape[1] if label.dim() == 2 else 1
    if size > 1 and _is_binary(label):
        return LabelSchema("multilabel", size, tuple(range(size)))
    return LabelSchema("regression", size)
