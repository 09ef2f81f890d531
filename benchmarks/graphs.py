"""The comparison's datasets by name. Each is generated and built once, in the work folder."""

import os
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import relations
import shop
from workload import prepare, prepare_typed

import lightning_gnn as lg

REAL = ("tolokers", "ogbl_ddi")  # read from LIGHTNING_GNN_DATA


def _typed(args: Namespace) -> lg.Graph:
    return prepare_typed(Namespace(work=args.work, scale=args.scale / 10))


def _shop(share: float, args: Namespace) -> lg.Graph:
    scale = args.scale * share
    folder = args.work / f"shop-{scale:g}"
    return lg.build_dataset(shop.write_tables(folder / "tables", scale), folder / "dataset")


def _relations(count: int, args: Namespace) -> lg.Graph:
    folder = args.work / f"relations-{count}"
    return lg.build_dataset(relations.write_tables(folder / "tables", count), folder / "dataset")


def _real(name: str, args: Namespace) -> lg.Graph:
    return lg.build_dataset(Path(os.environ["LIGHTNING_GNN_DATA"], name), args.work / name)


BUILDERS: dict[str, Callable[[Namespace], lg.Graph]] = {
    "standard": prepare,
    "typed": _typed,
    "shop": partial(_shop, 1),
    "shop-tenth": partial(_shop, 0.1),
    "relations-10": partial(_relations, 10),
    "relations-200": partial(_relations, 200),
    **{name: partial(_real, name) for name in REAL},
}


def is_available(name: str) -> bool:
    return name not in REAL or bool(os.environ.get("LIGHTNING_GNN_DATA"))
