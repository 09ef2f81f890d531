"""Graphs that come as sparse matrices: MatrixMarket files, and PyG's `adj_t` and sparse `x`."""

import bz2
import gzip
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
import torch_geometric.transforms as T
from torch_geometric.data import Data, HeteroData

import lightning_gnn as lg
from lightning_gnn.builder.importers import tables
from tests.builder.graphs import edge_list, stored
from tests.builder.test_layouts import node_splits, ogb, write

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:Unable to accurately infer")
BANNER = "%%MatrixMarket matrix "
PATH = BANNER + "coordinate pattern symmetric\n% a note\n4 4 3\n2 1\n3 2\n3 3\n"
PATH_EDGES = [(0, 1), (1, 0), (1, 2), (2, 1), (2, 2)]
EDGES = torch.tensor([[2, 3, 0, 0, 1], [0, 0, 1, 2, 2]])  # sorted by destination, as in adj_t
WEIGHTS = torch.tensor([2.0, 0, 3, 4, 5])
X = torch.arange(8.0).reshape(4, 2)


class SparseTensor:
    """What is used of torch_sparse's class, which needs a compiler to install."""

    def __init__(self, matrix):
        self.matrix = matrix

    def coo(self):
        values = self.matrix.values()
        return *self.matrix.indices(), None if (values == 1).all() else values

    def sparse_sizes(self):
        return tuple(self.matrix.shape)


LAYOUTS = {
    "coo": lambda matrix: matrix,
    "csr": lambda matrix: matrix.to_sparse_csr(),
    "csc": lambda matrix: matrix.to_sparse_csc(),
    "blocks": lambda matrix: matrix.to_dense().to_sparse_bsr((1, 2)),
    "dense": lambda matrix: matrix.to_dense(),
    "torch_sparse": SparseTensor,
    "scipy": lambda matrix: scipy.sparse.csr_array(matrix.to_dense().numpy()),
}


def adj_t(values, shape=(4, 4)):
    size = (*shape, *values.shape[1:])
    return torch.sparse_coo_tensor(EDGES.flip(0), values, size, check_invariants=True).coalesce()


def pairs_of(graph, relation=None):
    return sorted(edge[:2] for edge in edge_list(graph, relation))


def weighted_edges(graph):
    weights = graph.edge_stores[graph.schema.relation()].weight.tolist()
    return sorted((a, b, weight) for (a, b, _), weight in zip(edge_list(graph), weights))


@pytest.mark.parametrize(
    ("shape", "field", "symmetry"),
    [
        ((6, 6), "real", "general"),
        ((6, 6), "integer", "symmetric"),
        ((6, 6), "real", "skew-symmetric"),
        ((4, 7), "integer", "general"),
    ],
)
def test_a_matrix_market_file_has_the_entries_of_its_matrix(shape, field, symmetry):
    rng = np.random.default_rng(0)
    dense = rng.integers(2, 9, shape) * (rng.random(shape) < 0.4)
    if symmetry != "general":
        dense = dense + dense.T if symmetry == "symmetric" else dense - dense.T
    scipy.io.mmwrite("g.mtx", scipy.sparse.coo_array(dense), field=field, symmetry=symmetry)
    graph = lg.build_dataset("g.mtx")
    found = np.zeros(shape)
    for (a, b, _), value in zip(edge_list(graph, "edge"), graph.edge_features("edge")["x"]):
        found[a, b] += value.item()
    assert found.tolist() == dense.tolist()


def test_matrix_market_as_people_get_it():
    Path("g.mtx.gz").write_bytes(gzip.compress(PATH.encode()))
    Path("G.MTX.bz2").write_bytes(bz2.compress(PATH.replace("\n", "\r\n").encode()))
    with zipfile.ZipFile("g.zip", "w") as archive:
        archive.writestr("g/g.mtx", PATH[1:])  # as Network Repository writes the banner
        archive.writestr("readme.html", "")
    Path("both.mtx").write_text(PATH.replace("4 4 3", "4 4 5") + "1 2\n2 3\n")
    cells = "0\n1\n0\n0\n0\n1\n0\n1\n0\n0\n"
    Path("dense.mtx").write_text(f"{BANNER}array integer symmetric\n4 4\n{cells}")
    for name in ("g.mtx.gz", "G.MTX.bz2", "g.zip", "both.mtx", "dense.mtx"):
        graph = lg.build_dataset(name)
        assert (graph.num_nodes(), pairs_of(graph)) == (4, PATH_EDGES), name


def test_a_stored_zero_is_pointed_out(caplog):
    Path("g.mtx").write_text(BANNER + "coordinate real general\n2 2 2\n1 2 0\n2 1 3\n")
    assert pairs_of(lg.build_dataset("g.mtx")) == [(1, 0)]
    assert "stores 1 zero(s)" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PATH.replace("3 3\n", ""), "no valid MatrixMarket file"),
        (PATH + "4 1\n", "no valid MatrixMarket file"),
        (PATH.replace("3 2", "9 2"), "no valid MatrixMarket file"),
        ("1 2\n2 3\n", "no valid MatrixMarket file"),
        (BANNER + "coordinate complex general\n2 2 1\n1 2 1 1\n", "real numbers"),
    ],
    ids=["cut", "long", "outside", "no banner", "complex"],
)
def test_a_bad_matrix_market_file(text, message):
    Path("g.mtx").write_text(text)
    with pytest.raises(lg.InputError, match=f"g.mtx .*{message}"):
        lg.build_dataset("g.mtx")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_adj_t_has_a_row_for_each_destination(layout):
    matrix = LAYOUTS[layout](adj_t(WEIGHTS + 1))
    expected = sorted(zip(*EDGES.tolist(), (WEIGHTS + 1).tolist()))
    assert weighted_edges(lg.build_dataset(Data(adj_t=matrix))) == expected
    assert weighted_edges(lg.Graph.from_tensors(adj_t=matrix)) == expected
    shifted = [(a + 4, b + 4, weight) for a, b, weight in expected]
    assert weighted_edges(lg.build_dataset([Data(adj_t=matrix)] * 2)) == expected + shifted


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
@pytest.mark.parametrize("attr", ["edge_weight", "edge_attr", None])
def test_pygs_own_transform_changes_nothing(layout, attr, caplog):
    typed = HeteroData(a={"x": X}, b={"x": X[:3]})
    edges = {"edge_index": EDGES, "edge_weight": WEIGHTS, "edge_attr": torch.rand(5, 2)}
    typed["a", "to", "b"].update(edges)
    transform = T.ToSparseTensor(attr, layout=layout)
    assert stored(lg.build_dataset(transform(typed))) == stored(lg.build_dataset(typed))
    small = [Data(x=X, y=torch.tensor([i]), **edges) for i in range(2)]
    assert stored(lg.build_dataset(list(map(transform, small)))) == stored(lg.build_dataset(small))
    assert "not read" not in caplog.text


def test_unsorted_and_parallel_entries_keep_their_features():
    entries = torch.tensor([[2, 0, 2], [1, 3, 1]])
    matrix = torch.sparse_coo_tensor(entries, torch.ones(3), (4, 4), check_invariants=True)
    graph = lg.build_dataset(Data(adj=matrix, edge_attr=torch.tensor([[0.0], [1], [2]])))
    assert sorted(edge_list(graph)) == [(0, 3, 1), (2, 1, 0), (2, 1, 2)]
    assert graph.edge_features()["x"][:, 0].tolist() == [row for *_, row in edge_list(graph)]


def test_signed_values_are_a_feature():
    data = Data(adj_t=adj_t(WEIGHTS - 1))
    for graph in (*map(lg.build_dataset, (data, [data])), lg.Graph.from_tensors(adj_t=data.adj_t)):
        assert graph.edge_features()["x"].flatten().tolist() == (WEIGHTS - 1).tolist()


def test_the_shape_of_adj_t_gives_or_checks_the_counts():
    relation, matrix = ("a", "to", "b"), adj_t(torch.ones(5), (3, 6))
    typed = HeteroData()
    typed[relation].adj_t = matrix
    for graph in (lg.build_dataset(typed), lg.Graph.from_tensors(adj_t={relation: matrix})):
        assert (graph.num_nodes("a"), graph.num_nodes("b")) == (6, 3)
        assert graph.edge_stores[relation].weight is None
    typed["a"].num_nodes = 3
    with pytest.raises(lg.InputError, match="a row for each destination"):
        lg.build_dataset(typed)
    with pytest.raises(lg.InputError, match="a row for each destination"):
        lg.Graph.from_tensors(adj_t={relation: matrix}, num_nodes={"a": 3})
    with pytest.raises(lg.InputError, match="`adj_t=`"):
        lg.Graph.from_tensors(matrix)


@pytest.mark.parametrize("layout", ["csr", "csc", "torch_sparse", "scipy"])
def test_a_sparse_x(layout, monkeypatch):
    monkeypatch.setattr(tables, "PART_BYTES", 50)
    dense = torch.rand(9, 4) * (torch.rand(9, 4) < 0.4)
    dense[-1] = 0
    data = Data(x=LAYOUTS[layout](dense.to_sparse()), edge_index=EDGES)
    for graph in (*map(lg.build_dataset, (data, [data])), lg.Graph.from_tensors(EDGES, x=data.x)):
        assert torch.equal(graph.node_features()["x"], dense)


def test_attributes_that_are_not_read_are_named_once(caplog):
    lg.build_dataset(Data(x=X, edge_index=EDGES, edge_type=EDGES[0], pos=X))
    lg.build_dataset([Data(x=X, edge_index=EDGES, z=X, edge_time=EDGES[0])] * 3)
    typed = HeteroData(a={"x": X, "year": X})
    typed["a", "to", "a"].update({"adj_t": adj_t(WEIGHTS), "edge_weight": WEIGHTS + 1})
    lg.build_dataset(typed)
    named = [record.args[0] for record in caplog.records if "not read" in record.msg]
    assert named == [
        "edge_type, pos",
        "edge_time, z",
        "the adjacency matrix's values of ('a', 'to', 'a'), year of 'a'",
    ]


def test_blank_labels_stay_in_their_places():
    rows = [[np.nan, 1], [np.nan, np.nan], [0, np.nan], [1, 0]]
    graphs = [Data(x=X, edge_index=EDGES, y=torch.tensor([row]).float()) for row in rows]
    cells = [["" if np.isnan(value) else value for value in row] for row in rows]
    sizes = {"edge": [(0, 0)] * 4, "num-node-list": [1] * 4, "num-edge-list": [1] * 4}
    splits = node_splits("random", [0, 1], [2], [3])
    for source in (graphs, write("graphs", ogb(splits, **sizes, **{"graph-label": cells}))):
        graph = lg.build_dataset(source)
        np.testing.assert_array_equal(graph.graph_store.label, rows)
        assert graph.schema.graph_label().kind == "multilabel"
    nodes = write("nodes", ogb(splits, **{"node-label": ["", 1, '""', 0]}))
    assert lg.build_dataset(nodes).labels().tolist() == [-1, 1, -1, 0]
