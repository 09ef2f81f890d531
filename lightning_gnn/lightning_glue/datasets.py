"""Checking that the ranks have one dataset between them, and connecting its parts."""

from lightning_gnn.errors import InputError
from lightning_gnn.graph.graph import Graph
from lightning_gnn.lightning_glue.trainer_view import TrainerView

_AGAIN = "Build it again on all machines together."


def meet(graph: Graph | str, view: TrainerView) -> None:
    """Collective. A rank that could not open its graph gives the reason, and every rank raises."""
    world = view.world
    for rank, failure in enumerate(world.gather(graph if isinstance(graph, str) else None)):
        if failure:
            raise InputError(f"Rank {rank} has no dataset: {failure}")
    assert not isinstance(graph, str)
    if world.size == 1 and not graph.part:
        return
    part = graph.part
    places = world.gather(part and (part.machine, part.machines))
    if not any(places):
        world.check_agreement({"the dataset": graph.fingerprint[:12]})
        return
    for rank, (name, path) in enumerate(
        builds := world.gather((graph.fingerprint[:12], graph.path))
    ):
        if name != builds[0][0] or not places[rank]:
            state = (
                f"is of the build {name}, and rank 0's of {builds[0][0]}"
                if places[rank]
                else "is whole"
            )
            raise InputError(
                f"A part of the spread dataset is stale: rank {rank}'s, {path}, {state}. {_AGAIN}"
            )
    assert part
    if not view.group and world.size > 1:
        raise InputError(
            f'{part}, so a rank cannot sample by itself. Use strategy="ddp_cooperative", or give '
            "every machine the whole dataset."
        )
    machines = [place[0] for place in places if place]
    if len({place[1] for place in places if place}) > 1:
        raise InputError(f"The parts were built for different numbers of machines. {_AGAIN}")
    if missing := sorted(set(range(part.machines)) - set(machines)):
        raise InputError(
            f"{part}, and no rank has part {missing[0]}. Run on all {part.machines} machines, each "
            'with its own part and strategy="ddp_cooperative".'
        )
    if machines != sorted(machines):
        raise InputError(
            f"The ranks have the parts {machines}. Give each machine the node rank that it had in "
            "the build."
        )
    part.connect(view.group, machines)
