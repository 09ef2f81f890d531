"""Evening out several loads over the parts of a graph, at little cost to its cut."""

import numpy as np

from lightning_gnn.kernels.cpu.jit import kernel

Links = tuple[np.ndarray, np.ndarray, np.ndarray]  # indptr, indices, weights


@kernel
def _pulls(links: Links, owners: np.ndarray, node: int, out: np.ndarray) -> None:
    out[:] = 0
    for edge in range(links[0][node], links[0][node + 1]):
        out[owners[links[1][edge]]] += links[2][edge]


@kernel
def _change(totals: np.ndarray, shares: np.ndarray, sign: int, limit: float) -> float:
    """In the squared excess of one part's loads, if it gains or loses a node."""
    change = 0.0
    for i in range(len(shares)):
        change += max(totals[i] + sign * shares[i] - limit, 0) ** 2 - max(totals[i] - limit, 0) ** 2
    return change


@kernel
def costs(
    links: Links, owners: np.ndarray, shares: np.ndarray, totals: np.ndarray, limit: float
) -> np.ndarray:
    """For each node, the edges that moving it would cut, over the excess that it would relieve.

    `shares[node]` and `totals[part]` have each load, over its mean for a part.
    """
    out, pulls = np.full(len(owners), np.inf), np.zeros(len(totals))
    for node in range(len(owners)):
        relief = -_change(totals[owners[node]], shares[node], -1, limit)
        if relief > 0:
            _pulls(links, owners, node, pulls)
            own, pulls[owners[node]] = pulls[owners[node]], 0
            out[node] = (own - pulls.max()) / relief
    return out


@kernel
def move(
    links: Links,
    owners: np.ndarray,
    shares: np.ndarray,
    totals: np.ndarray,
    limit: float,
    nodes: np.ndarray,
) -> int:
    """Move each node, if that lowers the excess, to where it has most edges. Returns how many."""
    moved, pulls = 0, np.zeros(len(totals))
    for node in nodes:
        home, best = owners[node], -1
        relief = -_change(totals[home], shares[node], -1, limit)
        if relief <= 0:
            continue
        _pulls(links, owners, node, pulls)
        for part in range(len(totals)):
            helps = part != home and _change(totals[part], shares[node], 1, limit) < 0.9 * relief
            if helps and (best < 0 or pulls[part] > pulls[best]):
                best = part
        if best >= 0:
            for i in range(shares.shape[1]):
                totals[home, i] -= shares[node, i]
                totals[best, i] += shares[node, i]
            owners[node], moved = best, moved + 1
    return moved
