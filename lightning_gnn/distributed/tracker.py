"""One batch's exchange plans, and the check that a model has used them."""

from dataclasses import dataclass

from lightning_gnn.distributed.routing import ExchangePlan
from lightning_gnn.errors import InputError

FIX = """In cooperative mode a rank holds only the rows that it owns, so write the model as:
    h = batch.x
    for conv, block in zip(self.convs, batch.blocks):
        h = conv(block.inputs(h), block.edge_index)
    out = batch.outputs(h)"""


@dataclass(frozen=True)
class ExchangeTracker:
    blocks: list[ExchangePlan]  # outermost hop first
    outputs: ExchangePlan
    rows_fetched: int
    first_block: int = 0  # 1 if the outermost block has no plan

    @property
    def plans(self) -> list[ExchangePlan]:
        return [*self.blocks, self.outputs]

    def begin(self) -> None:
        """Forget what callbacks have looked at: only the step's own use counts."""
        for plan in self.plans:
            plan.usage.needed = plan.usage.exchanged = False

    def skipped(self) -> str | None:
        """The first exchange that was left out though its rows or edges were used, with the fix."""
        for i, plan in enumerate(self.plans, self.first_block):
            if plan.usage.needed and not plan.usage.exchanged:
                call = "batch.outputs" if plan is self.outputs else f"batch.blocks[{i}].inputs"
                return f"The model did not call `{call}(h)`. {FIX}"
        return None

    def check(self) -> None:
        """Raise if an exchange was left out."""
        problem = self.skipped()
        if problem:
            raise InputError(problem)


class TrackedBatch:
    """What the strategy knows of a batch."""

    _tracker: ExchangeTracker | None = None
