import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_gnn as lg
from tests.helpers import datamodule, heterogeneous, predictor, shop_spec, trainer


def table(count, **options):
    return lg.nn.SparseEmbedding(
        lg.Graph.from_tensors([[0], [0]], num_nodes=count).schema, 4, **options
    )


def test_each_row_follows_an_adam_of_its_own():
    ours = table(6, lr=0.1, weight_decay=0.2).double()
    rows = [torch.nn.Parameter(row.clone()) for row in ours.weight]
    adam = torch.optim.Adam(rows, lr=0.1, weight_decay=0.2)
    for _ in range(8):
        adam.zero_grad()
        for ids in torch.randint(5, (2, 2)):  # accumulated, and with repeats
            ours(ids).sin().sum().backward()
            torch.stack([rows[i] for i in ids]).sin().sum().backward()
        ours.step()
        adam.step()
    assert_close(ours.weight, torch.stack(rows).detach())


def test_a_step_makes_nothing_of_the_tables_size():
    ours, sizes = table(100_000), []
    held = {rows.data_ptr() for rows in ours.materialize().values()}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs):
            out = function(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor) and (
                out.data_ptr() not in held or "index_put" not in str(function)
            ):
                sizes.append(out.numel() * ("slice" not in str(function)))
            return out

    before = ours.weight.clone()
    with Watch():
        ours(torch.tensor([5, 99_999])).sum().backward()
        ours.step()
    assert max(sizes) <= 8
    assert (ours.weight != before).any(1).nonzero()[:, 0].tolist() == [5, 99_999]


def test_a_table_that_nothing_updates_says_so():
    ours = table(3)
    with pytest.raises(lg.InputError, match="nothing updates it"), pytest.warns(match="nothing"):
        for _ in range(200):
            ours(torch.tensor([0])).sum().backward()


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_a_trainer_updates_it_also_from_bare_loaders(precision):
    def weight(bare):
        data = datamodule(heterogeneous(), [-1, -1])
        model = predictor(data, featureless="sparse")
        before = model.gnn.inputs[2].weight.clone()
        trainer(precision=precision, limit_val_batches=0).fit(
            model, data.train_dataloader() if bare else data
        )
        assert not model.gnn.inputs[2].weight.equal(before)
        return model.gnn.inputs[2].weight

    assert weight(False).dtype == torch.float32
    assert_close(weight(True), weight(False), rtol=0, atol=1e-2 * (precision != "32-true"))


def test_rows_follow_their_ids_to_another_build(tmp_path):
    spec = shop_spec(tmp_path)
    first, second = (datamodule(spec, [-1, -1], partitions=n) for n in (1, 4))
    model, run = predictor(first, featureless="sparse"), trainer()
    run.fit(model, first)
    run.save_checkpoint("model.ckpt")
    (expected,) = trainer().test(model, first, verbose=False)
    loaded = lg.NodePredictor.load_from_checkpoint("model.ckpt", weights_only=True)
    for other, path in ((loaded, None), (predictor(second, featureless="sparse"), "model.ckpt")):
        assert trainer().test(other, second, path, verbose=False)[0] == pytest.approx(expected)


def test_weight_averaging_saves_the_trained_table():
    data = datamodule(heterogeneous(), [-1, -1])
    model, run = predictor(data, featureless="sparse"), trainer(callbacks=WeightAveraging())
    run.fit(model, data)
    run.save_checkpoint("model.ckpt")
    loaded = lg.NodePredictor.load_from_checkpoint("model.ckpt")
    assert_close(loaded.gnn.inputs[2].rows, model.gnn.inputs[2].rows)
    assert model.gnn.inputs[2].rows["steps"].any()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_table_that_is_made_late_learns_unless_frozen(frozen):
    class Late(lg.NodePredictor):
        def configure_model(self):
            self.gnn = lg.nn.GNN(data.schema, hidden_size=8, featureless="sparse")
            self.gnn.requires_grad_(not frozen)

    data = datamodule(heterogeneous(), [-1, -1])
    trainer().fit(model := Late(data.schema, hidden_size=8, featureless="constant"), data)
    assert model.gnn.inputs[2].rows["steps"].any() != frozen
