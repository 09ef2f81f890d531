"""An anchor task's label edges, its splits, and the messages that they leave."""

import warnings
from dataclasses import dataclass

import numpy as np

from lightning_gnn.graph.csr import CSR
from lightning_gnn.graph.graph import Graph
from lightning_gnn.graph.schema import LABEL_EDGES, SPLITS, Relation
from lightning_gnn.graph.splits import SplitRule
from lightning_gnn.kernels.cpu.bits import BitSet
from lightning_gnn.kernels.cpu.pairs import are_edges
from lightning_gnn.kernels.cpu.rng import mix_all
from lightning_gnn.kernels.interface import NO_MASK
from lightning_gnn.sampling.message_graph import MessageGraph
from lightning_gnn.tasks.edge_splits import pair_hash_parts
from lightning_gnn.tasks.exclusion import EdgeExcluder
from lightning_gnn.tasks.splitting import Splitting, overlap, rest_of, split_items

DEFAULT_FRACTION = 0.3
DEFAULT_SPLIT = SplitRule(val=0.1, test=0.1)


@dataclass(frozen=True)
class AnchorLabels:
    positives: CSR
    all_positives: CSR  # with those that no split asks about, which are still no negatives
    negatives: CSR
    anchors: dict[str, np.ndarray]  # by split, "predict" included
    messages: MessageGraph
    are_edges_too: bool  # whether a training positive can be in `messages`


def label_edges(
    graph: Graph,
    relation: Relation,
    fraction: float | None,
    splitting: Splitting,
    excluder: EdgeExcluder,
) -> AnchorLabels:
    """From the relation's label tables, or else from a `fraction` of its edges."""
    edges, name = graph.edge_stores[relation], relation[0]
    tables = {
        kind: edges.read_label_edges(kind) for kind in LABEL_EDGES if kind in edges.label_edges
    }
    count, none = graph.num_nodes(name), np.empty(0, np.int64)
    positives = tables["positives"] if fraction is None else _choose(graph, relation, fraction)
    eligible = np.diff(positives.indptr) > 0
    given = {
        split: by_type[name]
        for split in (*SPLITS, "predict")
        if (by_type := splitting.ids(split, {name: count}, graph.schema.node_type))
    }
    if splitting.has_ids:
        anchors = {split: given.get(split, none) for split in SPLITS}
        if "train" not in given:
            anchors["train"] = rest_of(count, [anchors["val"], anchors["test"]])
        for i, split in enumerate(SPLITS):
            ids, later = anchors[split], [anchors[other] for other in SPLITS[i + 1 :]]
            anchors[split] = ids[~overlap(split, ids, later, "anchor(s)", "They are left out.")]
    else:
        stored = graph.schema.edges[relation].anchors.get("split")
        default = SplitRule.parse("anchors.split", stored) if stored else DEFAULT_SPLIT
        rule, store = splitting.rule or splitting.fold or default, graph.node_stores[name]
        anchors = split_items(repr(name), rule, graph.schema.id_maps[name].hashes, store, eligible)

    stage = np.zeros(count, np.uint8)
    stage[anchors["val"]], stage[anchors["test"]] = 1, 2
    (src, dst), everything = positives.pairs(), positives
    asked = slice(None) if fraction else stage[src] > 0
    messages = MessageGraph(graph, excluder.hold_out(relation, [(src[asked], dst[asked])]))
    if name == relation[2]:
        # Learning that u retrieves v would answer the later question of whether v retrieves u.
        flipped = are_edges(*positives, NO_MASK.kept, src, dst) & (stage[dst] > stage[src])
        positives = CSR.of(src[~flipped], dst[~flipped], count) if flipped.any() else positives
    eligible = np.diff(positives.indptr) > 0
    for split, ids in anchors.items():
        anchors[split] = ids[eligible[ids]]
        if split in given and len(anchors[split]) < len(ids):
            warnings.warn(
                f"{len(ids) - len(anchors[split]):,} {split} anchor(s) have no positive. They are "
                f"left out of the {split} seeds.",
                stacklevel=2,
            )
    anchors["predict"] = given.get("predict", np.arange(count))
    src, dst = tables["negatives"].pairs() if "negatives" in tables else (none, none)
    true = ~are_edges(*everything, NO_MASK.kept, dst, src)  # a pair in both tables is a positive
    negatives = CSR.of(src[true], dst[true], count)
    return AnchorLabels(
        positives, everything, negatives, anchors, messages, are_edges_too=fraction is None
    )


def _choose(graph: Graph, relation: Relation, fraction: float) -> CSR:
    """By a stable hash of the pair, so that both directions and all copies go together."""
    marks = (
        mix_all(hashes) / 2.0**64 <= fraction for hashes, _ in pair_hash_parts(graph, relation)
    )
    positions = BitSet.of_marks(marks, graph.num_edges(relation)).members()
    return CSR.of(*graph.edge_stores[relation].ends(positions), graph.num_nodes(relation[0]))
