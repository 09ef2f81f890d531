"""The error for a source that is of no kind that can be built."""

from lightning_gnn.errors import InputError

_KNOWN = """These can be read:
- a built dataset;
- a spec (graph.yaml) of CSV, Parquet, JSON Lines, TFRecord or NumPy tables, which \
`lightning-gnn init` drafts;
- on this machine, an OGB, GraphBolt or TU dataset, as a folder or a zip;
- on this machine, a MatrixMarket file (.mtx, .mtx.gz) or a SciPy sparse matrix (.npz);
- a GiGL task config;
- in Python, PyG's `Data`, `HeteroData` and datasets, and SciPy's sparse matrices.
Load any other graph with its own library, and pass it as one of these."""


def unknown_source(problem: str) -> InputError:
    return InputError(f"{problem} {_KNOWN}")
