"""The pictures of `bench` and `inspect`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightning_gnn.errors import check_choice, import_extra
from lightning_gnn.graph.cut import divide
from lightning_gnn.graph.graph import Graph
from lightning_gnn.timing import Span

_COLOURS = {"sample": "C0", "fetch": "C2", "model": "C7", "exchange": "C1", "wait": "C3"}
_STEPS_SHOWN = 8


def check(path: str) -> Any:
    """Check that `path` can be plotted to, before any long work. Returns matplotlib's `Figure`."""
    check_choice("plot: the file's ending", Path(path).suffix.lower(), (".png", ".svg", ".pdf"))
    return import_extra("matplotlib.figure", "plot", "plot=").Figure


def timeline(spans: Sequence[Span], path: str) -> None:
    """Plot the stages of the first few steps, with a row for each thread."""
    stop = [span.stop for span in spans if span.stage == "model"][:_STEPS_SHOWN][-1]
    spans = [span for span in spans if span.start < stop]
    start = min(span.start for span in spans)
    threads = sorted({span.thread for span in spans})
    figure = check(path)(figsize=(11, 1.6 + 0.45 * len(threads)), layout="constrained")
    axes = figure.subplots()
    for name, colour in _COLOURS.items():
        own = [span for span in spans if span.stage == name]
        if not own:
            continue
        rows = [threads.index(span.thread) for span in own]
        lefts = 1e3 * (np.array([span.start for span in own]) - start)
        rights = 1e3 * (np.array([span.stop for span in own]) - start)
        axes.barh(rows, rights - lefts, 0.7, lefts, color=colour, label=name, ec="white", lw=0.5)
    names = [
        name.removeprefix("lightning_gnn-").replace("MainThread", "training") for name in threads
    ]
    axes.set(yticks=range(len(threads)), yticklabels=names, xlabel="milliseconds")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    _save(figure, path)


def dataset(graph: Graph, path: str) -> None:
    """Plot the distribution of in-degrees, and the balance of the partitions."""
    figure = check(path)(figsize=(11, 4), layout="constrained")
    degrees, balance = figure.subplots(1, 2)
    for relation, store in graph.edge_stores.items():
        values, counts = np.unique(np.diff(store.indptr), return_counts=True)
        # Matplotlib would hide a label that begins with "_", and read "$" as mathematics.
        label = " " + relation[1].replace("$", r"\$")
        degrees.plot(values, counts[::-1].cumsum()[::-1], drawstyle="steps-pre", label=label)
    degrees.set(
        xscale="symlog", yscale="log", xlabel="in-degree", ylabel="nodes with at least that"
    )
    degrees.set_xlim(left=0)
    degrees.legend()
    division = divide(graph)
    for shift, name, sizes in ((-0.2, "nodes", division.nodes), (0.2, "edges", division.edges)):
        balance.bar(np.arange(len(sizes)) + shift, sizes / (sizes.mean() or 1), 0.4, label=name)
    balance.set(xlabel="partition", ylabel="size over the mean")
    balance.locator_params(axis="x", integer=True, min_n_ticks=1)
    balance.legend(loc="lower right")
    _save(figure, path)


def _save(figure: Any, path: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
