"""What the comparison measures. To measure something else, add a `Stage` to a `Workload` here.

A new dataset goes into graphs.py, and a new sampler or layer into each `run_*.py` that has it.
The peers' environments import this file too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from workload import (
    BATCH_SIZE,
    CLASSES,
    FANOUTS,
    HIDDEN,
    LINK_FANOUTS,
    RELATIONS_FANOUTS,
    RELATIONS_WIDTH,
    SHADOW_FANOUTS,
    SHOP_FANOUTS,
    TYPED_FANOUTS,
)

OURS = "lightning_gnn"
GRAPHBOLT = "graphbolt"
TUNED = "graphbolt-tuned"  # the same, with a tuned allocator
PYG = "pyg"
PYG_SHADOW = "pyg_shadow"
PEERS = (GRAPHBOLT, TUNED, PYG, PYG_SHADOW)


@dataclass(frozen=True)
class Stage:
    """One job, which ours and each of `peers` are timed on."""

    name: str  # unique in its workload
    action: str  # "sample", "fetch" (with sampling), "train", or a step's matrix "products"
    peers: Sequence[str] = ()
    dataset: str = "standard"
    task: str = "node"  # or "link"
    sampler: str = "neighbor"  # a key of SAMPLERS in run_ours.py
    fanouts: Sequence[int] = tuple(FANOUTS)
    batch_size: int = BATCH_SIZE
    edges_like: str | None = None  # adjust the batch size to draw as many edges as this sampler
    layer: str = "sage"  # a key of LAYERS in run_ours.py
    hidden: int = HIDDEN
    classes: int = CLASSES
    seconds: float = 1.5  # the least that each round is timed for
    slow: Sequence[str] = ()  # those whose batch takes seconds, and who so run fewer


@dataclass(frozen=True)
class Ratio:
    """One time over another, each named by its stage and contestant."""

    over: tuple[str, str]
    under: tuple[str, str]
    at_least: float | None = None
    at_most: float | None = None


@dataclass(frozen=True)
class Workload:
    """Stages that take turns, and the ratios between their times that we aim for."""

    stages: Sequence[Stage]
    ratios: Sequence[Ratio] = ()


def lead(stage: str, peer: str, at_least: float) -> Ratio:
    return Ratio((stage, peer), (stage, OURS), at_least=at_least)


def cost(stage: str, baseline: str, at_most: float) -> Ratio:
    return Ratio((stage, OURS), (baseline, OURS), at_most=at_most)


def _standard() -> Workload:
    peers = (GRAPHBOLT, TUNED, PYG)
    stages = [
        Stage("sample", "sample", peers, seconds=3),
        Stage("fetch", "fetch", peers, seconds=3),
        Stage("train", "train", peers, seconds=3, slow=[PYG]),
        Stage("products", "products"),
        Stage("precomputed-train", "train", sampler="precomputed", seconds=3),
        # Precomputing leaves every layer its destinations, so the products' shapes are the same.
        Stage("precomputed-products", "products"),
    ]
    ratios = [
        lead("sample", GRAPHBOLT, at_least=18),
        lead("fetch", GRAPHBOLT, at_least=10),
        lead("train", GRAPHBOLT, at_least=4),
        cost("train", "products", at_most=2),
        cost("precomputed-train", "precomputed-products", at_most=1.5),
    ]
    return Workload(stages, ratios)


def _links() -> Workload:
    link = {"task": "link", "fanouts": LINK_FANOUTS}
    stages = [
        Stage("link-sample", "sample", (GRAPHBOLT, TUNED, PYG), **link),
        Stage("link-fetch", "fetch", (GRAPHBOLT, TUNED), **link),
        Stage("labor-sample", "sample", (GRAPHBOLT, TUNED), sampler="labor"),
    ]
    return Workload(stages)


def _attention() -> Workload:
    stages = [
        Stage("train", "train", seconds=3),
        Stage("gat-train", "train", layer="gat", seconds=3),
        Stage("pyg-gat-train", "train", layer="pyg-gat", slow=[OURS]),
    ]
    ratios = [
        cost("gat-train", "train", at_most=3),
        Ratio(("pyg-gat-train", OURS), ("gat-train", OURS), at_least=3),
    ]
    return Workload(stages, ratios)


def _shop() -> Workload:
    shop = {"dataset": "shop", "fanouts": SHOP_FANOUTS, "batch_size": 512}
    whole = [
        Stage("temporal-latest", "sample", [PYG], sampler="temporal-latest", **shop),
        # GraphBolt 2.1 has no "latest".
        Stage(
            "temporal-uniform",
            "sample",
            [PYG, GRAPHBOLT],
            sampler="temporal-uniform",
            slow=[GRAPHBOLT],
            **shop,
        ),
        Stage("weighted", "sample", sampler="weighted", **shop),
        # Of the two temporal samplers, "latest" draws fewer edges, which is the harder test.
        Stage("plain", "sample", edges_like="temporal-latest", **shop),
    ]
    stages = []
    for stage in whole:
        tenth = replace(stage, name=f"{stage.name}-tenth", dataset="shop-tenth", peers=())
        stages += [stage, tenth]
    ratios = []
    for name in ("temporal-latest", "temporal-uniform"):
        ratios.append(cost(name, "plain", at_most=2.5))
        ratios.append(lead(name, PYG, at_least=3))
        ratios.append(cost(name, f"{name}-tenth", at_most=1.5))
    ratios.append(cost("weighted", "weighted-tenth", at_most=1.5))
    return Workload(stages, ratios)


def _relations() -> Workload:
    stages = []
    for action in ("fetch", "train"):
        for count in (10, 200):
            stage = Stage(
                f"{action}-{count}",
                action,
                (GRAPHBOLT, PYG),
                dataset=f"relations-{count}",
                fanouts=RELATIONS_FANOUTS,
                batch_size=256,
                hidden=RELATIONS_WIDTH,
                classes=RELATIONS_WIDTH,
            )
            if action == "train" and count == 200:
                stage = replace(stage, slow=stage.peers)
            stages.append(stage)
    ratios = [cost("fetch-200", "fetch-10", at_most=2), cost("train-200", "train-10", at_most=3)]
    return Workload(stages, ratios)


def _against_both(*actions: str, **options: object) -> Workload:
    return Workload([Stage(action, action, (GRAPHBOLT, PYG), **options) for action in actions])


# In the order of a run. A contestant ends after its last workload on a dataset, so those on one
# dataset are together, and `GATConv` comes when the peers' memory is free.
WORKLOADS = {
    "standard": _standard(),
    "links": _links(),
    "small": _against_both("sample", "fetch", "train", batch_size=32),
    "shadow": Workload(
        [Stage("sample", "sample", [PYG_SHADOW], sampler="shadow", fanouts=SHADOW_FANOUTS)]
    ),
    "attention": _attention(),
    "shop": _shop(),
    "relations": _relations(),
    "typed": _against_both("sample", "fetch", dataset="typed", fanouts=TYPED_FANOUTS),
    "tolokers": _against_both("sample", "fetch", "train", dataset="tolokers"),
    "ogbl_ddi": _against_both("sample", dataset="ogbl_ddi", task="link", fanouts=LINK_FANOUTS),
}
