"""A batch's blocks, and how its outputs follow from them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from lightning_gnn.distributed.routing import ExchangePlan
from lightning_gnn.errors import InputError
from lightning_gnn.features.column import Move
from lightning_gnn.sampling.block import Block, Nodes
from lightning_gnn.sampling.deferred import Deferred


@dataclass(frozen=True)
class BatchStructure:
    """Its features are still lazy."""

    # Outermost hop first. An induced subgraph has two: all edges, and those into the seeds.
    blocks: list[Block]
    inputs: dict[str, Nodes]
    output_counts: dict[str, int]  # rows of the last layer
    output_plan: ExchangePlan | None  # in cooperative mode, from those rows to this rank's outputs
    output_rows: dict[str, Tensor]  # each output's row after that, unless they are in order
    default_layers: int | None = None  # only of an induced subgraph, which serves any number
    # Set while `inputs` has a row for each outermost edge. It makes the structure that users see.
    deferred: Deferred[BatchStructure] | None = None

    def with_distinct_inputs(self) -> BatchStructure:
        return self if self.deferred is None else self.deferred.get()

    def as_it_is(self) -> BatchStructure:
        """With distinct inputs if anyone has asked for them, as they may have been edited."""
        if self.deferred is None or self.deferred.made is None:
            return self
        return self.deferred.made

    @property
    def is_induced(self) -> bool:
        return self.default_layers is not None

    def blocks_for(self, num_layers: int) -> list[Block]:
        if not self.is_induced:
            if num_layers != len(self.blocks):
                raise InputError(
                    f"The sampler has {len(self.blocks)} fan-out(s), but the model has "
                    f"{num_layers} layer(s). Give one fan-out for each layer."
                )
            return self.blocks
        if num_layers == 0:
            return []
        all_edges, into_seeds = self.blocks
        return [all_edges] * (num_layers - 1) + [into_seeds]

    def moved(self, move: Move) -> BatchStructure:
        inputs = {name: nodes.moved(move) for name, nodes in self.inputs.items()}
        blocks = []
        for block in self.blocks:
            shares_inputs = block.sources is self.inputs
            blocks.append(block.moved(move, inputs if shares_inputs else None))
        return replace(
            self,
            blocks=blocks,
            inputs=inputs,
            output_rows={name: move.send(rows) for name, rows in self.output_rows.items()},
            output_plan=None if self.output_plan is None else self.output_plan.moved(move),
        )
