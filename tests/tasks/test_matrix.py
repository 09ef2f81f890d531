"""Every task, graph, fan-out, way of hiding and of negatives, against the user's own tensors."""

import itertools
from collections import Counter

import pytest
import torch

import lightning_gnn as lg
from lightning_gnn.features.column import Column
from lightning_gnn.sampling.self_loops import LoopTable
from tests.helpers import datamodule, typed
from tests.tasks.graphs import pairs_of, tensors

FANOUTS = {
    "fixed": lambda target: [3, 2],
    "by relation": lambda target: [{target: 2, "*": 1}, {target: -1, "*": 0}],
    "all": lambda target: [-1, -1],
}
WAYS = ("pair", "edge", "none", "reverse ids", "reverse relations")
# A node task has nothing to hide but nodes, and only a link task has negatives.
TASKS = [("node", inductive, 0) for inductive in (False, True)]
TASKS += [("edge", way, 0) for way in WAYS] + list(itertools.product(["link"], WAYS, (0, 2)))
CASES = list(itertools.product(TASKS, ("homogeneous", "heterogeneous"), FANOUTS))


class Reference:
    def __init__(self, kind):
        self.arguments, self.target, self.reverse, self.reverse_ids = tensors(kind)
        self.ends = {r: e.T.tolist() for r, e in self.arguments["edge_index"].items()}

    def joining(self, ids):
        """(relation, id) of every edge between the ends of these target edges."""
        pairs = {tuple(self.ends[self.target][i]) for i in ids}
        found = {
            (self.target, i) for i, e in enumerate(self.ends[self.target]) if tuple(e) in pairs
        }
        turned = enumerate(self.ends[self.reverse])
        return found | {(self.reverse, i) for i, (a, b) in turned if (b, a) in pairs}

    def hidden(self, way, ids):
        own = {(self.target, i) for i in ids}
        if way == "reverse ids":
            return own | {(self.reverse, int(self.reverse_ids[i])) for i in ids}
        return {"edge": own, "none": set()}.get(way, self.joining(ids))

    def touching(self, name, nodes):
        return {
            (r, i)
            for r, ends in self.ends.items()
            for i, edge in enumerate(ends)
            if any(t == name and node in nodes for t, node in zip(r[::2], edge))
        }

    def check_blocks(self, batch, fanouts, absent):
        given, types = self.arguments, list(self.arguments["x"])
        for name, ids in typed(batch.input_ids, types).items():
            assert typed(batch.x, types)[name].cpu().equal(given["x"][name][ids.cpu()])
        for block, entry in zip(batch.blocks[::-1], fanouts, strict=True):
            src, dst = (typed(ids, types) for ids in (block.src_ids, block.dst_ids))
            for r, ends in self.ends.items():
                ids, index, features, adjacency = (
                    typed(part, [r])[r]
                    for part in (
                        block.edge_ids,
                        block.edge_index,
                        block.edge_features,
                        block.adjacency,
                    )
                )
                found = torch.stack([src[r[0]][index[0]], dst[r[2]][index[1]]], 1).tolist()
                assert found == [ends[i] for i in ids.tolist()]
                assert features["x"].cpu().equal(given["edge_features"][r][ids.cpu()])
                assert len(set(ids.tolist())) == len(ids)
                assert not {(r, i) for i in ids.tolist()} & absent
                left = [edge for i, edge in enumerate(ends) if (r, i) not in absent]
                outgoing, incoming = (Counter(edge[side] for edge in left) for side in (0, 1))
                expected = [incoming[node] for node in dst[r[2]].tolist()]
                assert [part.tolist() for part in adjacency.degrees()] == [
                    [outgoing[node] for node in src[r[0]].tolist()],
                    expected,
                ]
                # The full fan-out shows that edges were taken away before the draw.
                fanout = entry if isinstance(entry, int) else entry.get(r, entry["*"])
                expected = [n if fanout < 0 else min(n, fanout) for n in expected]
                assert adjacency.counts().tolist() == expected


def all_tensors(value):
    """Whatever a batch holds, found without knowing its fields."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Column):
        return [value.read()]
    is_graph = isinstance(value, lg.Graph | lg.Schema | LoopTable)
    if is_graph or type(value).__name__.endswith("Device"):
        return []
    parts = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    return [
        t for p in (parts.values() if isinstance(parts, dict) else parts) for t in all_tensors(p)
    ]


def check_case(task, kind, fanouts, device="cpu", placement=None):
    (name, way, negatives), reference = task, Reference(kind)
    graph, target = lg.Graph.from_tensors(**reference.arguments), reference.target
    if name == "node":
        key, splits = target[2], {"train": range(15), "val": range(15, 19), "test": range(19, 24)}
        task, held = lg.NodeTask(inductive=way, **splits), set()
    else:
        key, hide = target, {"reverse ids": reference.reverse_ids}.get(way, way)
        hide = {target[1]: reference.reverse[1]} if way == "reverse relations" else hide
        options = {"negatives": negatives, "eval_negatives": negatives} if name == "link" else {}
        make = lg.LinkTask if name == "link" else lg.EdgeTask
        task = make(target, hide=hide, split={"val": 0.15, "test": 0.15}, **options)
    fanouts = FANOUTS[fanouts](target)
    data = datamodule(graph, fanouts, 24, task=task, device=device, placement=placement, prefetch=0)
    batches = {s: list(getattr(data, f"{s}_dataloader")()) for s in ("train", "val", "test")}
    seen = {
        split: [i for batch in each for i in typed(batch.seeds, [key])[key].tolist()]
        for split, each in batches.items()
    }
    total = 24 if name == "node" else graph.num_edges(target)
    assert all(seen.values())
    assert sorted(i for ids in seen.values() for i in ids) == list(range(total))
    if name != "node":
        held = reference.joining(seen["val"] + seen["test"])

    for split, batch in ((split, batch) for split, each in batches.items() for batch in each):
        ids, absent = typed(batch.seeds, [key])[key].tolist(), held
        if split == "train" and name != "node":
            absent = held | reference.hidden(way, ids)
        elif split == "train" and way:
            absent = reference.touching(key, range(15, 24))
        reference.check_blocks(batch, fanouts, absent)
        types = graph.schema.node_types
        outputs = batch.outputs(batch.blocks[-1].dst_ids)
        torch.testing.assert_close(typed(outputs, types), typed(batch.output_ids, types))
        assert {tensor.device.type for tensor in all_tensors(batch)} == {device}
        assert {tensor.device.type for tensor in all_tensors(batch.to("meta"))} == {"meta"}
        if name != "link":
            labels = reference.arguments["y" if name == "node" else "edge_y"][key][ids]
            assert typed(batch.y, [key])[key].tolist() == labels.tolist()
        if name == "node":
            continue
        features = typed(batch.seed_features, [key])[key]["x"].cpu()
        assert features.equal(reference.arguments["edge_features"][key][ids])
        pairs = pairs_of(batch, target)
        expected = labels.tolist() if name == "edge" else [1] * len(ids)
        ends = [reference.ends[target][i] for i in ids]
        assert pairs[: len(ids)] == [(*e, y, i) for i, (e, y) in enumerate(zip(ends, expected))]
        expected = [(a, 0, i) for i, (a, _) in enumerate(ends) for _ in range(negatives)]
        assert [(a, y, i) for a, _, y, i in pairs[len(ids) :]] == expected
        known = {
            tuple(edge)
            for i, edge in enumerate(reference.ends[target])
            if split != "train" or (target, i) not in held
        }
        assert not known & {pair[:2] for pair in pairs[len(ids) :]}
    data.teardown()


@pytest.mark.parametrize(("task", "kind", "fanouts"), CASES, ids=str)
def test_the_whole_matrix(task, kind, fanouts):
    check_case(task, kind, fanouts)
