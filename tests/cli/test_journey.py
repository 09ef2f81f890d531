"""From tables to exported rows, and the commands that explain a dataset or a step."""

from pathlib import Path

import pytest
import yaml

import lightning_gnn as lg
from lightning_gnn.cli.main import main
from tests.helpers import shop_spec
from tests.inference.reference import rows

QUIET = ["trainer.enable_progress_bar=false", "trainer.accelerator=cpu"]
CHECKPOINT = "ckpt_path=run/checkpoints/best.ckpt"


def write_tables(folder, users=60, labelled=True):
    Path(folder).mkdir()
    people = "".join(
        f"u{i},{20 + i},{'AB'[i % 2]}{',yes' if i % 2 else ',no'}\n" for i in range(users)
    )
    people = f"user_id,age,plan,label\n{people}"
    if not labelled:
        people = "".join(line.rpartition(",")[0] + "\n" for line in people.splitlines())
    Path(folder, "users.csv").write_text(people)
    Path(folder, "items.csv").write_text(
        "item_id,price\n" + "".join(f"i{i},{i}.5\n" for i in range(9))
    )
    buys = "".join(f"u{i},i{i % 9}\nu{i},i{i % 4}\n" for i in range(users))
    Path(folder, "buys.csv").write_text(f"user_id,item_id\n{buys}")


def test_from_three_tables_to_embeddings_and_predictions_on_a_newer_graph():
    write_tables("tables")
    main(["init", "data.source=tables"])
    with pytest.raises(SystemExit, match="force=true"):
        main(["init", "data.source=tables"])
    main(["fit", "data.source=tables", "output_dir=run", "trainer.max_epochs=30", *QUIET])
    main(["embed", CHECKPOINT, "output_dir=run", *QUIET])
    assert [row["id"] for row in rows("run/embeddings/items", "id")] == [f"i{i}" for i in range(9)]
    assert len(rows("run/embeddings/users", "id")) == 60

    write_tables("newer", users=70, labelled=False)
    spec = yaml.safe_load(Path("tables/graph.yaml").read_text())
    del spec["nodes"]["users"]["label"]
    Path("newer/graph.yaml").write_text(yaml.safe_dump(spec))
    main(
        ["predict", CHECKPOINT, "data.source=newer", "data.inference=true", "output_dir=b", *QUIET]
    )
    found = {row["id"]: row["prediction"] for row in rows("b/predictions", "id")}
    assert sum(found[f"u{i}"] == ("yes" if i % 2 else "no") for i in range(70)) > 60


def test_pairs(tmp_path):
    line = [f"data.source={shop_spec(tmp_path)}", "task=link", "trainer.max_epochs=1"]
    main(["fit", *line, "output_dir=run", *QUIET])
    Path("pairs.csv").write_text("src,dst\ns0,i1\n")
    main(["predict", CHECKPOINT, "pairs=pairs.csv", "output_dir=run", *QUIET])
    (row,) = rows("run/predictions", "row")
    assert (row["src"], row["dst"], 0 < row["score"] < 1) == ("s0", "i1", True)


def test_bench_and_the_plots(tmp_path, capsys):
    source = f"data.source={shop_spec(tmp_path)}"
    main(["bench", source, "steps=4", "plot=timeline.svg", *QUIET])
    output = capsys.readouterr().out
    assert all(text in output for text in ("sample", "model", "seeds/s", "Try:", "trainer.devices"))
    assert all(
        f"<!-- {name} -->" in Path("timeline.svg").read_text() for name in ("fetch", "model")
    )
    main(["inspect", source, "data.partitions=3", "plot=graph.svg"])
    assert "Edge cut" in capsys.readouterr().out and "sold_in" in Path("graph.svg").read_text()


def test_a_source_that_hydra_makes_is_not_made_again_by_its_checkpoint():
    source = "data.source={_target_:torch_geometric.datasets.KarateClub}"
    main(["fit", source, "trainer.max_epochs=1", "output_dir=run", *QUIET])
    assert b"_target_" not in Path("run/checkpoints/best.ckpt").read_bytes()
    main(["predict", CHECKPOINT, "output_dir=run", *QUIET])
    assert len(rows("run/predictions", "id")) == 34


@pytest.mark.parametrize(
    ("tables", "ends"),
    [
        ({"users": "user_id\n1\n2\n3", "knows": "user_id,friend_id\n1,2\n1,3"}, ("users", "users")),
        ({"banks": "name\na\nb", "pays": "step,sum,x,y\n1,5,a,b\n1,5,a,a"}, ("banks", "banks")),
        (
            {"a": "a_id\nu\nv", "b": "b_id\np\nq", "orders": "order_id,a_id,b_id\n1,u,p\n2,u,q"},
            ("a", "b"),
        ),
    ],
)
def test_a_draft_finds_the_ends_of_edges(tables, ends):
    for name, text in tables.items():
        Path(f"{name}.csv").write_text(text)
    main(["init"])
    assert lg.build_dataset("graph.yaml").schema.relation(name)[::2] == ends


def test_a_draft_of_a_bare_edge_list():
    Path("edges.txt").write_text("# a comment\n1 2\n2 3\n3 1\n1 4\n")
    main(["init"])
    assert lg.build_dataset("graph.yaml").num_edges() == 8
