import pytest
import torch
from torch_geometric.nn import GraphSAGE, to_hetero

import lightning_gnn as lg
from tests.helpers import CITES, WRITES, WRITTEN, datamodule, homogeneous, random_edges


def test_a_whole_pyg_model_equals_its_full_graph_pass():
    graph, seeds = homogeneous(), [5, 199, 5, 17, 80]
    batch = next(iter(datamodule(graph, [-1, -1], task=lg.NodeTask(val=seeds)).val_dataloader()))
    data, model = batch.to_pyg(), GraphSAGE(6, 8, 2)
    edge_index = torch.stack(graph.find_edges(range(graph.num_edges())))
    expected = model(graph.node_features()["x"], edge_index)[seeds]
    torch.testing.assert_close(model(data.x, data.edge_index)[: data.batch_size], expected)
    trimmed = model(
        data.x,
        data.edge_index,
        num_sampled_nodes_per_hop=data.num_sampled_nodes,
        num_sampled_edges_per_hop=data.num_sampled_edges,
    )
    torch.testing.assert_close(trimmed[: data.batch_size], expected)
    assert torch.equal(data.y, graph.labels()[data.n_id])
    assert torch.equal(data.n_id[data.edge_index], edge_index[:, data.e_id])
    assert torch.equal(data.edge_attr, graph.edge_features()["x"][data.e_id])


@pytest.mark.parametrize("fanouts", [[], [3, 3, 3]])
def test_each_node_is_expanded_once(fanouts):
    data = next(iter(datamodule(homogeneous(), fanouts).train_dataloader())).to_pyg()
    assert data.validate()
    assert len(data.e_id.unique()) == data.num_edges == sum(data.num_sampled_edges)
    assert (data.edge_index[1].bincount() <= 3).all()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_heterogeneous_pyg_model_equals_its_full_graph_pass():
    x = {"paper": torch.randn(30, 4), "author": torch.randn(30, 4)}
    edges = {r: random_edges(30, 30, 50, None) for r in (CITES, WRITES, WRITTEN)}
    graph = lg.Graph.from_tensors(edges, x=x, val={"paper": [7, 2]})
    data = next(iter(datamodule(graph, [-1, -1]).val_dataloader())).to_pyg()
    model = to_hetero(GraphSAGE(4, 8, 2), data.metadata())
    out = model(data.x_dict, data.edge_index_dict)["paper"][: data["paper"].batch_size]
    torch.testing.assert_close(out, model(x, edges)["paper"][[7, 2]])
