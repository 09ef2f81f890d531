"""Plain-Python views of batches with a subgraph for each seed, and naive versions of those."""

from collections import Counter, defaultdict

import numpy as np

import lightning_gnn as lg


def edge_list(graph, without=()):
    """(relation, edge id, source, destination) as messages flow, with nodes as (type, id)."""
    edges = []
    for relation in graph.schema.edges:
        src, dst = graph.find_edges(range(graph.num_edges(relation)), relation)
        for number, (a, b) in enumerate(zip(src.tolist(), dst.tolist())):
            ends = [(relation[0], a), (relation[2], b)]
            if graph.schema.direction == "out":
                ends.reverse()
            if (relation, number) not in without:
                edges.append((graph.schema.flowing(relation), number, *ends))
    return edges


def induced(edges, nodes):
    return Counter(edge for edge in edges if edge[2] in nodes and edge[3] in nodes)


def within(edges, seed, hops):
    nodes = {seed}
    for _ in range(hops):
        nodes |= {src for _, _, src, dst in edges if dst in nodes}
    return nodes


def pagerank(edges, seed, alpha):
    """Exact, by a linear solve. A walk that meets a dead end is lost."""
    nodes = sorted({seed, *(end for edge in edges for end in edge[2:])})
    number = {node: i for i, node in enumerate(nodes)}
    steps = np.zeros((len(nodes), len(nodes)))
    for _, _, src, dst in edges:
        steps[number[src], number[dst]] += 1
    steps /= np.maximum(steps.sum(0), 1)
    start = alpha * (np.arange(len(nodes)) == number[seed])
    return dict(zip(nodes, np.linalg.solve(np.eye(len(nodes)) - (1 - alpha) * steps, start)))


def subgraphs_of(batch):
    """For each distinct output: it, its cut-off, and the nodes and edges that can reach its row."""
    block = batch.blocks_for(2)[0]
    ids = {name: nodes.ids.tolist() for name, nodes in block.sources.items()}
    incoming = defaultdict(list)
    for relation, edges in block.edges.items():
        src, dst = edges.adjacency.edge_index().tolist()
        for number, a, b in zip(edges.ids.read().tolist(), src, dst):
            incoming[relation[2], b].append((relation, number, (relation[0], a)))

    def node(row):
        return row[0], ids[row[0]][row[1]]

    for name, count in batch.blocks_for(1)[0].dst_counts.items():
        for place in range(count):
            rows, edges = [(name, place)], Counter()
            for row in rows:
                for relation, number, source in incoming[row]:
                    edges[relation, number, node(source), node(row)] += 1
                    if source not in rows:
                        rows.append(source)
            nodes = {node(row) for row in rows}
            assert len(nodes) == len(rows)
            times = block.sources[name].times
            yield node(rows[0]), None if times is None else int(times[place]), nodes, edges


class RandomWalks(lg.Sampler):
    """A user's sampler, for any graph."""

    supports_time = True

    def __init__(self, walks=3, length=2, temporal=None):
        super().__init__()
        self.walks, self.length, self.temporal = walks, length, temporal

    def sample(self, seeds, context):
        walkers = [nodes.repeat(self.walks) for nodes in seeds.values()]
        visited = []
        for _ in range(self.length):
            walkers = [
                context.neighbors(nodes, relation, fanout=1).sources
                for nodes in walkers
                for relation in context.relations
                if relation[2] == nodes.node_type
            ]
            visited += walkers
        return context.induced_subgraph(visited)


SAMPLERS = {
    "shadow": lambda: lg.ShadowSampler([3, 2]),
    "ppr": lambda: lg.PPRSampler(6, epsilon=1e-3),
    "walks": RandomWalks,
}
