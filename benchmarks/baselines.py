"""Test scores that need no model."""

from pathlib import Path

import numpy as np
import torch

import lightning_gnn as lg


def constant(source: Path) -> dict[str, float]:
    """The best constant for an edge task, fitted to the training labels and to the test's own."""
    data = lg.GraphDataModule(source, lg.EdgeTask(), lg.NeighborSampler([]))
    (relation,) = data.task.targets(data.graph)
    loaders = {"train": data.train_dataloader(), "test": data.test_dataloader()}
    y = {split: torch.cat([b.y[relation] for b in loader]) for split, loader in loaders.items()}
    label, scores = data.schema.edge_label(relation), {}
    for split, known in y.items():
        if label.kind == "regression":
            scores[f"rmse, from {split}"] = (y["test"] - known.mean()).square().mean().sqrt()
        else:
            shares = known.bincount(minlength=label.size) / len(known)
            scores[f"loss, from {split}"] = -shares[y["test"]].log().mean()
            scores[f"accuracy, from {split}"] = (y["test"] == shares.argmax()).float().mean()
    return {name: round(float(value), 4) for name, value in scores.items()}


def popularity(source: Path) -> dict[str, float]:
    """Ranks authors by their papers among the messages and the training positives."""
    task = lg.AnchorTask("written_by", max_positives=-1)
    data = lg.GraphDataModule(source, task, lg.NeighborSampler([-1]), batch_size=10**6)
    (relation,), count = task.targets(data.graph), data.graph.num_nodes("author")

    def positives(batch: lg.Batch) -> tuple[np.ndarray, np.ndarray]:
        targets = batch.output_ids["author"][batch.pairs[relation][1]]
        return batch.pair_seed[relation].numpy(), targets.numpy()

    (train,), (test,), seeds = (
        data.train_dataloader(),
        data.test_dataloader(),
        task.seeds(data.graph, "test"),
    )
    papers = seeds.messages.in_degree(relation) + np.bincount(positives(train)[1], minlength=count)
    scores = np.tile(papers, (test.batch_size, 1))
    # As for the model, an anchor's neighbours do not compete.
    scores[tuple(seeds.known(test.seeds["paper"].numpy(), np.arange(count)))] = -1
    anchor, target = positives(test)
    scores[anchor, target] = papers[target]
    hits = (np.argsort(-scores, 1)[anchor, :10] == target[:, None]).any(1)
    return {"recall@10": round(float((np.bincount(anchor, hits) / np.bincount(anchor)).mean()), 4)}
