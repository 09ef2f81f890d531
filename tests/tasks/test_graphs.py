import pytest
import torch
import torch_geometric as pyg
from torch.testing import assert_close

import lightning_gnn as lg
from tests.helpers import datamodule, simple_spec, trainer, write_spec
from tests.tasks.graphs import collection

TU = {
    "A": "1, 2\n2, 1\n3, 4\n5, 4\n",
    "graph_indicator": "1\n1\n2\n2\n2\n3\n",
    "graph_labels": "1\n-1\n1\n",
    "node_labels": "0\n5\n0\n0\n5\n5\n",
}


def whole(source, **options):
    data = datamodule(source, [-1, -1], 99, task=lg.GraphTask(), **options)
    return next(iter(data.predict_dataloader()))


def write_tu(folder, **changes):
    for name, text in (TU | changes).items():
        if text is not None:
            (folder / f"SET_{name}.txt").write_text(text)
    return folder


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize("partitions", [1, 3])
def test_batches_equal_pygs_disjoint_union(reduce, partitions):
    graphs, convs = collection(), [pyg.nn.SAGEConv(3, 3) for _ in range(2)]
    task = lg.GraphTask(train=range(20))
    data, seen = datamodule(graphs, [-1, -1], task=task, partitions=partitions), []
    for batch in data.train_dataloader():
        seen += batch.seeds.tolist()
        union = pyg.data.Batch.from_data_list([graphs[i] for i in batch.seeds])
        h, expected, merged = batch.x, union.x, batch.to_pyg()
        for conv, block in zip(convs, batch.blocks):
            h, expected = conv(block.inputs(h), block.edge_index), conv(expected, union.edge_index)
            merged.x = conv(merged.x, merged.edge_index)
        expected = pyg.utils.scatter(expected, union.batch, reduce=reduce)
        assert_close(batch.pool(batch.outputs(h), reduce), expected)
        assert_close(pyg.utils.scatter(merged.x, merged.batch, reduce=reduce), expected)
        assert_close([batch.y, merged.y, batch.graph_index], [union.y, union.y, union.batch])
    assert sorted(seen) == list(range(20))


def test_the_same_graphs_are_built_once():
    assert lg.build_dataset(collection()).path == lg.build_dataset(collection()).path


def test_heterogeneous_graphs_train_and_are_named():
    graphs = []
    for i in range(24):
        data = pyg.data.HeteroData(y=torch.tensor([float(i % 3)]))
        data["atom"].x, data["ring"].num_nodes = torch.ones(2, 1), i % 3
        data["ring", "has", "atom"].edge_index = torch.arange(i % 3).repeat(2, 1)
        graphs.append(data)
    data = datamodule(graphs, [-1], task=lg.GraphTask(fold=(0, 4)))
    model, run = (
        lg.GraphPredictor(data.schema, hidden_size=8, num_layers=1, lr=0.05),
        trainer(max_epochs=20),
    )
    run.fit(model, data)
    assert run.callback_metrics["val/mae"] < 0.2
    assert [i for out in run.predict(model, data) for i in out["ids"]] == list(range(24))


def test_the_tu_layout(tmp_path):
    batch = whole(write_tu(tmp_path))
    assert (batch.graph.original_graph_ids(batch.seeds).tolist(), batch.y.tolist()) == (
        [1, 2, 3],
        [1, 0, 1],
    )
    assert batch.pool(batch.outputs(batch.x), "sum").tolist() == [[1, 1], [2, 1], [0, 1]]
    assert batch.graph.num_edges() == 4


def test_a_converted_source_builds_into_a_relative_root(tmp_path):
    assert lg.build_dataset(write_tu(tmp_path), "a/relative/root").num_edges() == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"A": None}, "Cannot read .*SET_A.txt"),
        ({"A": "1, 7\n"}, "SET_A.txt has the id 7"),
        ({"A": "1, x\n"}, "Cannot read .*SET_A.txt"),
        ({"A": "1, 3\n"}, "two different graphs"),
        ({"graph_labels": "1\n"}, "SET_graph_labels.txt has the shape .* 3 rows are expected"),
    ],
)
def test_a_damaged_tu_file_is_named(tmp_path, changes, message):
    with pytest.raises(lg.InputError, match=message):
        lg.build_dataset(write_tu(tmp_path, **changes))


def spec_with(folder, nodes="a,m2\nb,m2\nc,m1\n", edges="a,b\n", node=None):
    spec = simple_spec({"graph": "g"} if node is None else node)
    spec["graphs"] = {"files": "graphs.csv", "id": "g", "label": "y", "split": "s", "features": "f"}
    graphs = "g,y,s,f\nm2,toxic,train,2\nm1,safe,test,1\nempty,safe,train,0\n"
    files = {"nodes_csv": "id,g\n" + nodes, "edges_csv": "a,b\n" + edges, "graphs_csv": graphs}
    return write_spec(folder, spec, **files)


def test_tables_with_a_graph_column(tmp_path):
    batch = whole(spec_with(tmp_path))
    assert batch.graph.original_graph_ids(batch.seeds).tolist() == ["empty", "m1", "m2"]
    assert batch.pool(torch.ones(3), "sum").tolist() == batch.seed_features["x"][:, 0].tolist()
    assert batch.y.tolist() == [0, 0, 1]
    assert datamodule(batch.graph, task=lg.GraphTask()).num_seeds("train") == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes": "a,m2\nb,m9\n"}, r"column 'g' has 1 row\(s\) with an unknown graph"),
        ({"nodes": "a,m2\nb,\n"}, "a null id"),
        ({"edges": "a,c\n"}, r"1 edge\(s\) join nodes of two different graphs"),
        ({"node": {}}, r"nodes.n.graph is missing"),
    ],
)
def test_a_bad_collection_is_named(tmp_path, changes, message):
    with pytest.raises(lg.InputError, match=message):
        lg.build_dataset(spec_with(tmp_path, **changes))


def test_from_tensors_and_its_refusals():
    graph = lg.Graph.from_tensors([[0], [2]], graph_index=[1, 0, 1], graph_y=[0.5, 2.0])
    assert whole(graph).output_ids.tolist() == [1, 0, 2]
    with pytest.raises(lg.InputError, match="this dataset is one graph"):
        whole(lg.Graph.from_tensors([[0], [2]]))
    with pytest.raises(lg.InputError, match="Item 0 of the source is int"):
        whole([1, 2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": torch.tensor([[1, 2]])}, "has 2 integers"),
        ({"edge_index": torch.tensor([[0, 1]] * 3), "edge_attr": None}, r"not \[2, edges\]"),
    ],
)
def test_ambiguous_pyg_graphs_are_refused(change, message):
    graphs = collection(4)
    for data in graphs:
        for name, value in change.items():
            data[name] = value
    with pytest.raises(lg.InputError, match=message):
        lg.build_dataset(graphs)


def test_a_binary_float_is_a_class():
    graphs = collection(3)
    for data, y in zip(graphs, (1.0, float("nan"), 0.0)):
        data.y = y
    assert whole(graphs).y.tolist() == [1, -1, 0]
