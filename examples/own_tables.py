"""From CSV files with text ids to a prediction for each of them."""

import random
import tempfile
from pathlib import Path

import lightning as L

import lightning_gnn as lg

SPEC = """
nodes:
  user:
    files: users.csv
    id: name
    features: [age]
    label: plan
    split: {val: 0.1, test: 0.2}
  club: {}  # no table: its ids come from the edges, and the model learns a row for each
edges:
  member_of:
    files: members.csv
    src: {type: user, column: user}
    dst: {type: club, column: club}
    reverse: has_member
"""


def write_tables(folder):
    """A user's plan follows from their club."""
    rng = random.Random(0)
    clubs = {f"user{i}": rng.randrange(10) for i in range(1000)}
    users = [f"{u},{rng.random():.2f},{'paid' if c % 2 else 'free'}" for u, c in clubs.items()]
    members = [f"{user},club{club}" for user, club in clubs.items()]
    (folder / "users.csv").write_text("\n".join(["name,age,plan", *users]))
    (folder / "members.csv").write_text("\n".join(["user,club", *members]))
    (folder / "graph.yaml").write_text(SPEC)


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    write_tables(folder)
    graph = lg.build_dataset(folder / "graph.yaml", root=folder / "dataset")
    data = lg.GraphDataModule(graph, sampler=lg.NeighborSampler([10, 5]), batch_size=64)
    model = lg.NodePredictor(data.schema, hidden_size=32)
    trainer = L.Trainer(max_epochs=5, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, data)

    first = trainer.predict(model, data)[0]
    plans = data.schema.label("user").classes
    for user, scores in zip(first["ids"]["user"][:3], first["scores"]["user"]):
        print(user, plans[scores.argmax()])
    print("accuracy", trainer.test(model, data, verbose=False)[0]["test/accuracy"])
