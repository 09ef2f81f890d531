"""A generated graph to try things on."""

import torch

from lightning_gnn.graph.graph import Graph


def demo_graph(num_nodes: int = 10_000, seed: int = 0) -> Graph:
    """Generate a graph whose labels cannot be predicted without the neighbours.

    Each node has one of four colours, which its features show through noise. Its label is drawn
    independently, and six of its eight in-neighbours have the colour of that label. So a model
    that sees no neighbours scores 0.25.
    """
    classes = 4
    degree = 8
    informative = 6
    generator = torch.Generator().manual_seed(seed)
    per_colour = num_nodes // classes
    y = torch.randint(classes, (num_nodes,), generator=generator)
    x = 0.5 * torch.randn(num_nodes, 16, generator=generator, dtype=torch.float32)
    x[torch.arange(num_nodes), torch.arange(num_nodes) % classes] += 1
    colours = torch.randint(classes, (num_nodes, degree), generator=generator)
    colours[:, :informative] = y[:, None]
    src = classes * torch.randint(per_colour, (num_nodes, degree), generator=generator) + colours
    dst = torch.arange(num_nodes).repeat_interleave(degree)
    held_out = num_nodes // 5
    order = torch.randperm(num_nodes, generator=generator)
    val, test, train = order.split([held_out, held_out, num_nodes - 2 * held_out])
    edge_index = torch.stack([src.flatten(), dst])
    return Graph.from_tensors(edge_index, x=x, y=y, train=train, val=val, test=test)
