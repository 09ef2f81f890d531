"""Checking that the ranks have one dataset between them, and connecting its shards."""

from lightning_gnn.errors import InputError
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.shard import Shard
from lightning_gnn.lightning_glue.trainer_view import TrainerView

_REBUILD = "Build it again on all machines together."


def meet(graph: Graph | str, view: TrainerView) -> None:
    """Collective. Check the ranks' datasets against each other, and connect a spread one.

    A rank that could not open its graph gives the reason instead, and every rank raises.
    """
    world = view.world
    for rank, failure in enumerate(world.gather(graph if isinstance(graph, str) else None)):
        if failure:
            raise InputError(f"Rank {rank} has no dataset: {failure}")
    assert not isinstance(graph, str)
    shard = graph.part
    if world.size == 1 and not shard:
        return
    places = world.gather((shard.machine, shard.machines) if shard else None)
    if not any(places):
        world.check_agreement({"the dataset": graph.fingerprint[:12]})
        return
    _check_one_build(world.gather((graph.fingerprint[:12], graph.path)), places)
    assert shard
    if not view.group and world.size > 1:
        raise InputError(
            f'{shard}, so a rank cannot sample by itself. Use strategy="ddp_cooperative", or give '
            "every machine the whole dataset."
        )
    _check_all_shards_present(shard, places)
    shard.connect(view.group, [machine for machine, _ in places])


def disconnect(graph: Graph) -> None:
    """Undo `meet`, so that a spread dataset no longer reads through the run's process groups."""
    if graph.part:
        graph.part.connect(None)


def _check_one_build(
    builds: list[tuple[str, object]], places: list[tuple[int, int] | None]
) -> None:
    """`builds` has each rank's fingerprint and path."""
    expected = builds[0][0]
    for rank, (fingerprint, path) in enumerate(builds):
        if not places[rank]:
            state = "is whole"
        elif fingerprint != expected:
            state = f"is of the build {fingerprint}, and rank 0's of {expected}"
        else:
            continue
        raise InputError(
            f"A part of the spread dataset is stale: rank {rank}'s, {path}, {state}. {_REBUILD}"
        )


def _check_all_shards_present(shard: Shard, places: list[tuple[int, int]]) -> None:
    """`places` has each rank's machine, and the number of machines that it was built for."""
    if len({count for _, count in places}) > 1:
        raise InputError(f"The parts were built for different numbers of machines. {_REBUILD}")
    machines = [machine for machine, _ in places]
    missing = sorted(set(range(shard.machines)) - set(machines))
    if missing:
        raise InputError(
            f"{shard}, and no rank has part {missing[0]}. Run on all {shard.machines} machines, "
            'each with its own part and strategy="ddp_cooperative".'
        )
    if machines != sorted(machines):
        raise InputError(
            f"The ranks have the parts {machines}. Give each machine the node rank that it had in "
            "the build."
        )
