"""One batch's routes, and the check that a model has used them."""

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

    @property
    def routes(self) -> list[ExchangePlan]:
        return [*self.blocks, self.outputs]

    def begin(self) -> None:
        """Forget what callbacks have looked at: only the step's own use counts."""
        for route in self.routes:
            route.usage.needed = route.usage.exchanged = False

    def skipped(self) -> str | None:
        """The first exchange that was left out though its rows or edges were used, with the fix."""
        for i, route in enumerate(self.routes):
            if route.usage.needed and not route.usage.exchanged:
                call = "batch.outputs" if route is self.outputs else f"batch.blocks[{i}].inputs"
                return f"The model did not call `{call}(h)`. {FIX}"
        return None

    def check(self) -> None:
        if problem := self.skipped():
            raise InputError(problem)


class TrackedBatch:
    """What the strategy knows of a batch."""

    _tracker: ExchangeTracker | None = None
