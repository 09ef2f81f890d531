"""`embed`: every node's exact embedding, a layer at a time."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from lightning_gnn.builder.storage.scratch import Scratch, Spill
from lightning_gnn.datamodule import GraphDataModule
from lightning_gnn.distributed.group import CooperativeGroup
from lightning_gnn.errors import InputError, parse_bytes
from lightning_gnn.features.column import Column
from lightning_gnn.graph.ownership import owned_ids
from lightning_gnn.graph.schema import Relation
from lightning_gnn.inference.job import ExportModule
from lightning_gnn.inference.sweep import LayerSweep
from lightning_gnn.lightning_glue.trainer_view import TrainerView
from lightning_gnn.loading.batch import Batch
from lightning_gnn.nn.dense import activations
from lightning_gnn.nn.stack import GNN
from lightning_gnn.placement.placement import Placement
from lightning_gnn.sampling.block import Block
from lightning_gnn.sampling.neighbor import NeighborSampler, skipped_relations
from lightning_gnn.tasks.task import Task
from lightning_gnn.training.base import Predictor, typed

Layer = Callable[[Block, Any], Any]
_COPIES = 6  # of a row for each edge, that a layer and the exchange may hold between them
_LEAST_WIDTH = 1024  # bytes of a row, as a layer's output may be wider than its input


def embed(
    model: nn.Module,
    data: Any,
    path: str | os.PathLike[str],
    *,
    layers: Sequence[Layer] | None = None,
    inputs: Callable[[Batch], Any] | None = None,
    node_types: str | Sequence[str] | None = None,
    memory_limit: int | str = "1GB",
    trainer: L.Trainer | None = None,
) -> Path:
    """Write each node's `id` and `embedding` as Parquet, as a pass over the whole graph gives them.

    Args:
        model: A ready module or a `GNN`; or your own module, with `layers`.
        data: A GraphDataModule, a Graph, or the path of a built dataset.
        path: The folder to write. It also holds the rows between layers for a while.
        layers: For each layer of `model`, a function from a block and `h` to the next `h`.
        inputs: With `layers`: from a batch to the first `h`. Defaults to `batch.x`.
        node_types: Those to write. Defaults to all.
        memory_limit: For one chunk's rows, on each rank.
        trainer: Decides the devices, ranks and precision. Defaults to one device.
    """
    data = data if isinstance(data, GraphDataModule) else GraphDataModule(data, _NoTask())
    wanted: Any = data.schema.node_types if node_types is None else node_types
    wanted = wanted if isinstance(wanted, list | tuple) and wanted else [str(wanted)]
    names = sorted(set(map(data.schema.node_type, wanted)))
    job = _Embed(model, path, names, layers, inputs, parse_bytes("memory_limit", memory_limit))
    job.skipped = skipped_relations(data.eval_sampler, data.schema)[::-1]
    mapped = Placement("mapped", "mapped")  # a sweep reads each part of the graph once
    whole = _OneStep(data.graph, _NoTask(), NeighborSampler([]), node_features=(), placement=mapped)
    whole._stages = data._stages
    return job.run(whole, trainer)


class _NoTask(Task):
    def targets(self, graph: Any) -> list[Any]:
        return []

    def bind(self, graph: Any, temporal: bool = False) -> Any:
        return lambda _: ()


class _OneStep(GraphDataModule):
    """Lightning sees one step, within which the job runs loaders of its own."""

    def setup(self, stage: str | None = None) -> None:
        super().setup(None)

    def predict_dataloader(self) -> Any:
        return range(1)


class _Rows:
    """One type's rows between two layers, in a file, for this rank's `owned` ids."""

    def __init__(self, folder: Path, owned: np.ndarray, like: Tensor) -> None:
        self._spill, self._owned = Spill(Scratch(folder, 0), np.uint8), owned
        self._like = like[:0].cpu().clone()
        self.row_bytes = math.prod(like.shape[1:]) * like.element_size()

    def append(self, rows: Tensor) -> None:
        if rows.numel():
            self._spill.append(rows.cpu().contiguous().view(-1).view(torch.uint8).numpy())

    def finish(self, count: int) -> None:
        self._all, self._is_whole = self._like, len(self._owned) == count
        if self._spill.count:
            values = torch.from_numpy(self._spill.read()).view(self._like.dtype)
            self._all = values.view(len(self._owned), *self._like.shape[1:])

    def at(self, ids: Tensor) -> Column:
        places = ids.cpu()
        if not self._is_whole:
            places = torch.from_numpy(np.searchsorted(self._owned, places.numpy()))
        return Column(self._all, places, device=ids.device)


class _Embed(ExportModule):
    skipped: list[set[Relation]]  # by layer, those that the sampler has given no fan-out

    def __init__(
        self,
        model: nn.Module,
        path: Any,
        names: list[str],
        layers: Sequence[Layer] | None,
        inputs: Callable[[Batch], Any] | None,
        memory: int,
    ) -> None:
        super().__init__(model, path, names)
        self._names, self._memory, self._is_ours = names, memory, layers is None
        gnn = model.gnn if isinstance(model, Predictor) else model
        if layers is None and isinstance(gnn, GNN):
            if inputs is not None:
                raise InputError(
                    "A GNN makes its own inputs. Leave out `inputs`, or give `layers`."
                )
            inputs = gnn._input_rows
            layers = [partial(gnn._layer, i) for i in range(max(gnn.num_layers, 1))]
        if not isinstance(layers, Sequence) or not layers or not all(map(callable, layers)):
            raise InputError(
                f"To embed with {type(model).__name__}, give its `layers`: a list of functions "
                "such as `lambda block, h: conv(block.inputs(h), block.edge_index).relu()`."
            )
        self._layers, self._inputs = list(layers), inputs or attrgetter("x")

    def predict_step(self, *_: Any) -> None:
        data: Any = self.trainer.datamodule  # type: ignore[attr-defined]
        graph, view = data.graph, TrainerView(self.trainer)
        self._owned = {t: owned_ids(graph, t, view.world).numpy() for t in graph.schema.nodes}
        with _group(view) as group:
            rows: dict[str, _Rows] | None = None
            for number in range(len(self._layers) - 1):
                rows = self._spilled(data, self._sweep(data, group, number, rows))
            for batch, h in self._sweep(data, group, len(self._layers) - 1, rows):
                self._write(batch, h)

    def _sweep(
        self,
        data: GraphDataModule,
        group: CooperativeGroup | None,
        number: int,
        rows: dict[str, _Rows] | None,
    ) -> Iterator[tuple[Batch, dict[str, Tensor]]]:
        """Collective. A layer's output for this rank's nodes, in their order."""
        schema, world = data.schema, TrainerView(self.trainer).world
        last = number == len(self._layers) - 1
        owned = {t: ids for t, ids in self._owned.items() if not last or t in self._names}
        widths = [each.row_bytes for each in rows.values()] if rows else []
        widths = widths or [4 * schema.feature_size(name) for name in schema.nodes]
        budget = max(self._memory // (_COPIES * max(*widths, _LEAST_WIDTH)), 2)
        skipped = self.skipped[number] if len(self.skipped) == len(self._layers) else set()
        relations = [relation for relation in schema.relations if relation not in skipped]
        sweep = LayerSweep(data.graph, owned, relations, budget, self._is_ours, world)
        batches = data._loader_for(sweep, sweep, group)
        shown = self.trainer.is_global_zero and self.trainer.progress_bar_callback
        carried: dict[Relation, dict[str, Tensor]] = {}
        for chunk, batch in zip(
            sweep.chunks, tqdm(batches, f"Layer {number + 1}", disable=not shown)
        ):
            batch = self.on_after_batch_transfer(
                self.on_before_batch_transfer(batch).to(self.device)
            )
            (block,) = batch.blocks
            for relation, edges in block.edges.items() if chunk.pieces > 1 else ():
                carry = carried[relation] = carried[relation] if chunk.piece else {}
                block.edges[relation] = replace(
                    edges, adjacency=replace(edges.adjacency, carry=carry)
                )
            h = self._inputs(batch) if rows is None else self._read(batch, rows)
            h = typed(batch.outputs(self._layers[number](block, h)), schema.nodes)
            if chunk.piece == chunk.pieces - 1:
                yield batch, h
        activations.clear()

    def _read(self, batch: Batch, rows: dict[str, _Rows]) -> Any:
        h = {name: each.at(batch.sources[name].ids) for name, each in rows.items()}
        if self._is_ours:
            return h
        return batch.graph.schema.unwrap({t: v.read(activations.tensor) for t, v in h.items()})

    def _spilled(
        self, data: GraphDataModule, parts: Iterator[tuple[Batch, dict[str, Tensor]]]
    ) -> dict[str, _Rows]:
        rows: dict[str, _Rows] = {}
        for _, h in parts:
            for name, values in h.items():
                if name not in rows:
                    rows[name] = _Rows(self.export.drafts, self._owned[name], values)
                rows[name].append(values)
        for name, each in rows.items():
            each.finish(data.graph.num_nodes(name))
        return rows

    def _write(self, batch: Batch, h: Mapping[str, Tensor]) -> None:
        for name, ids in batch._seeds.ids.items():
            if name not in h:
                raise InputError(f"The last layer gave no {name!r} rows. Set `node_types={[*h]}`.")
            ready = self._is_ours and isinstance(self.model, Predictor)
            rows = self.model._embedding(h[name]) if ready else h[name]  # type: ignore[operator]
            self.export.write(name, {"id": batch.graph.original_ids(ids, name), "embedding": rows})


@contextmanager
def _group(view: TrainerView) -> Iterator[CooperativeGroup | None]:
    """Ranks cooperate under any strategy, so that each keeps only its own nodes' rows."""
    if view.group or view.world.size == 1:
        yield view.group
        return
    group = CooperativeGroup(None)
    try:
        yield group
    except BaseException as error:
        group.abort(error)
        raise
    group.close()
