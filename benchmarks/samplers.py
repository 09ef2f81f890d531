"""Each sampler on the standard workload: time, rows read, and misses in a cache of 500,000 rows."""

import argparse
import itertools
import time
from dataclasses import replace

import torch
from workload import BATCH_SIZE, FANOUTS, FEATURES, add_options, prepare

import lightning_gnn as lg

CACHE_ROWS, WARM_UP, BATCHES = 500_000, 32, 64
SAMPLERS = {
    "uniform": lg.NeighborSampler(FANOUTS),
    "LABOR": lg.LaborSampler(FANOUTS),
    "LABOR, layer dependency": lg.LaborSampler(FANOUTS, layer_dependency=True),
    "LABOR, κ = 32": lg.LaborSampler(FANOUTS, batch_dependency=32),
    "weighted": lg.NeighborSampler(FANOUTS, weighted=True),
    "weighted LABOR": lg.LaborSampler(FANOUTS, weighted=True),
    "temporal, uniform": lg.NeighborSampler(FANOUTS, temporal="uniform"),
    "temporal, latest": lg.NeighborSampler(FANOUTS, temporal="latest"),
}


def add_weights_and_times(graph: lg.Graph) -> None:
    """Uniform ones. The seeds come at the end, so that nearly all edges are before them."""
    ((relation, edges),), ((name, nodes),) = graph.edge_stores.items(), graph.node_stores.items()
    torch.manual_seed(0)
    count = graph.num_edges()
    weight, when = torch.rand(count), torch.randint(10**6, (count,))
    graph.edge_stores[relation] = replace(edges, weight=weight, time=when)
    graph.node_stores[name] = replace(
        nodes, time=torch.randint(9 * 10**5, 10**6, (graph.num_nodes(),))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--only", default="", help="the samplers whose name has this")
    args = parser.parse_args()
    add_weights_and_times(graph := prepare(args))
    print("| Sampler | ms per batch | Rows | Cache misses |\n|---|---|---|---|")
    for name, sampler in ((k, v) for k, v in SAMPLERS.items() if args.only in k):
        data = lg.GraphDataModule(graph, sampler=sampler, batch_size=BATCH_SIZE, node_features=[])
        loader = data.train_dataloader()
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        ids = [batch.input_ids.int() for batch in itertools.islice(batches, WARM_UP)]
        start = time.perf_counter()
        ids += [batch.input_ids.int() for batch in itertools.islice(batches, BATCHES)]
        milliseconds = 1e3 * (time.perf_counter() - start) / BATCHES
        data.teardown()
        cache = lg.CachedStore(graph.node_features()["x"], CACHE_ROWS * (4 * FEATURES + 36))
        for number, each in enumerate(ids):
            cache.misses *= number != WARM_UP
            lg.Column(cache).select(each).read()
        rows = sum(map(len, ids[WARM_UP:])) / BATCHES
        print(
            f"| {name} | {milliseconds:.0f} | {rows:,.0f} | {cache.misses / BATCHES:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
