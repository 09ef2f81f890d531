"""The shop: customers, products and timed orders, where a few products are huge hubs."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from workload import list_column

CUSTOMERS = 1_000_000
PRODUCTS = 100_000
ORDERS = 20_000_000
YEAR = 365 * 24 * 3600  # times are seconds within it

_SPEC = """\
nodes:
  customer: {files: customers.parquet, id: id, features: [x], time: time, split: split}
  order: {files: orders.parquet, id: id, features: [x], time: time}
  product: {files: products.parquet, id: id, features: [x]}
edges:
  placed_by:
    files: orders.parquet
    src: {type: order, column: id}
    dst: {type: customer, column: customer}
    reverse: places
    time: time
    weight: weight
  contains:
    files: orders.parquet
    src: {type: order, column: id}
    dst: {type: product, column: product}
    reverse: is_in
    time: time
    weight: weight
"""


def write_tables(folder: Path, scale: float) -> Path:
    """Write the graph as Parquet, unless it is there. Returns the path of its spec."""
    spec = folder / "graph.yaml"
    if spec.exists():
        return spec
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    customers, products, orders = (round(n * scale) for n in (CUSTOMERS, PRODUCTS, ORDERS))

    def write(name: str, rows: int, width: int, **columns: np.ndarray) -> None:
        x = list_column(rng.standard_normal((rows, width), np.float32))
        table = pa.table({"id": np.arange(rows), "x": x, **columns})
        pq.write_table(table, folder / f"{name}.parquet", row_group_size=500_000)

    # Every customer is a seed, and its time is its cut-off.
    cutoffs = rng.integers(YEAR // 2, YEAR, customers)
    write("customers", customers, 16, time=cutoffs, split=np.full(customers, "train"))
    write("products", products, 16)
    popularity = 1 / rng.permutation(np.arange(1, products + 1))
    write(
        "orders",
        orders,
        8,
        time=rng.integers(0, YEAR, orders),
        customer=rng.integers(0, customers, orders),
        product=rng.choice(products, orders, p=popularity / popularity.sum()),
        weight=1 - rng.random(orders, np.float32),  # never 0
    )
    spec.write_text(_SPEC)
    return spec
