from contextlib import nullcontext

import lightning as L
import pytest
import torch
import torch_geometric.nn as pyg
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch.testing import assert_close

import lightning_gnn as lg
from lightning_gnn.graph.compatibility import check_rows_follow_ids
from tests.helpers import Recorder, datamodule, heterogeneous, predictor, shop_spec, trainer


class OneCycle(lg.NodePredictor):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def fit(kind=lg.NodePredictor, ckpt_path=None, callbacks=(), data=None, **options):
    """Three epochs of five batches."""
    data, recorder = data or datamodule(heterogeneous(), prefetch=4), Recorder()
    torch.manual_seed(0)
    model = kind(data.schema, hidden_size=8)
    saves = any(isinstance(callback, L.pytorch.callbacks.Checkpoint) for callback in callbacks)
    run = trainer(
        max_epochs=3, callbacks=[recorder, *callbacks], enable_checkpointing=saves, **options
    )
    run.fit(model, data, ckpt_path=ckpt_path, weights_only=True)
    return recorder.batches, model.state_dict()


def saver(**options):
    return ModelCheckpoint(".", "{step}", save_top_k=-1, **options)


@pytest.mark.filterwarnings("error:.*resum.*")
@pytest.mark.parametrize("kind", [lg.NodePredictor, OneCycle])
@pytest.mark.parametrize(
    ("save", "options", "steps"),
    [
        ({"every_n_train_steps": 1}, {}, [1, 4, 5, 7, 10]),
        ({"every_n_train_steps": 1}, {"reload_dataloaders_every_n_epochs": 1}, [5, 7]),
        ({"every_n_train_steps": 1}, {"limit_train_batches": 3}, [2, 3, 4]),
        ({}, {}, [5, 10]),
        ({}, {"val_check_interval": 2}, [2, 4, 7]),
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(kind, save, options, steps):
    batches, weights = fit(kind, callbacks=[saver(**save)], **options)
    for step in steps:
        resumed, resumed_weights = fit(kind, f"step={step}.ckpt", **options)
        assert resumed == batches[step:], step
        assert_close(resumed_weights, weights, rtol=0, atol=0)


class Killed(Exception):
    pass


class Killer(L.Callback):
    """Saves and dies at the n-th moment at which a checkpoint may be written."""

    def __init__(self, moments, epochs):
        self.moments, self.epochs = moments, epochs

    def on_train_epoch_start(self, trainer, _):
        self.epochs.append(trainer.current_epoch)

    def on_train_batch_end(self, trainer, *_):
        self.moments -= 1
        if not self.moments:
            trainer.save_checkpoint("last.ckpt")
            raise Killed

    on_validation_end = on_train_epoch_end = on_train_batch_end


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("options", [{}, {"max_steps": 15}, {"limit_val_batches": 0}], ids=str)
@pytest.mark.parametrize("moments", [[5, 1, 4, 2], [6, 2, 4, 1], [7, 1, 6, 2]], ids=str)
def test_a_resumed_run_can_be_resumed_again(moments, options):
    epochs, path, options = [], None, options | {"num_sanity_val_steps": 0}
    for count in moments:
        with pytest.raises(Killed):
            fit(ckpt_path=path, callbacks=[Killer(count, epochs)], **options)
        path = "last.ckpt"
    _, weights = fit(ckpt_path=path, callbacks=[Killer(-1, epochs)], **options)
    assert_close(weights, fit(**options)[1], rtol=0, atol=0)
    assert epochs == [0, 1, 2]


def test_the_batch_that_failed_is_taken_again():
    class Failing(lg.NodePredictor):
        def training_step(self, batch, index):
            return super().training_step(batch, index) if self.global_step < 7 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        fit(Failing, callbacks=[OnExceptionCheckpoint(".")])
    assert fit(ckpt_path="on_exception.ckpt")[0] == fit()[0][7:]


def test_a_datamodule_starts_afresh_for_another_trainer():
    data = datamodule(heterogeneous())
    batches, _ = fit(data=data, callbacks=[saver(every_n_train_steps=2)], max_steps=2)
    fit(data=data, ckpt_path="step=2.ckpt", max_steps=2)
    assert fit(data=data, max_steps=2)[0] == batches


def test_resuming_without_a_trainer():
    def seeds(loader):
        return [batch.seeds["paper"].tolist() for _ in range(2) for batch in loader]

    expected = seeds(datamodule(heterogeneous()).train_dataloader())
    for taken in (2, 5):
        first, second = (datamodule(heterogeneous()).train_dataloader() for _ in range(2))
        list(zip(range(taken), first))
        second.load_state_dict(first.state_dict())
        assert seeds(second)[: 10 - taken] == expected[taken:]


def test_other_settings_are_refused_only_in_mid_epoch():
    fit(callbacks=[saver(every_n_train_steps=1)])
    with pytest.raises(lg.InputError, match="global batch size 8, but this run has 9"):
        fit(ckpt_path="step=7.ckpt", data=datamodule(heterogeneous(), batch_size=9))
    assert (
        len(fit(ckpt_path="step=5.ckpt", data=datamodule(heterogeneous(), batch_size=9))[0]) == 10
    )
    with pytest.raises(lg.InputError, match="sources or build options differ"):
        fit(ckpt_path="step=7.ckpt", data=datamodule(heterogeneous(seed=1)))


def shop(folder, partitions=1, **options):
    return datamodule(shop_spec(folder, **options), [-1, -1], root=folder, partitions=partitions)


def save(model, data):
    run = trainer()
    run.fit(model, data)
    run.save_checkpoint("saved.ckpt")


def scores(model, data, **options):
    results = trainer().predict(model, data, **options)
    return {i: s for r in results for i, s in zip(r["ids"]["n"], r["scores"]["n"])}


def test_embedding_rows_follow_the_original_ids(tmp_path):
    first, second = shop(tmp_path / "a"), shop(tmp_path / "b", partitions=4)
    assert (
        first.graph.original_ids(range(5), "shop").tolist()
        != second.graph.original_ids(range(5), "shop").tolist()
    )
    model = predictor(first)
    save(model, first)
    expected = scores(model, first)
    assert_close(scores(predictor(second), second, ckpt_path="saved.ckpt"), expected)
    assert_close(scores(lg.NodePredictor.load_from_checkpoint("saved.ckpt"), second), expected)
    loaded = lg.NodePredictor.load_from_checkpoint("saved.ckpt", schema=second.schema)
    assert_close(scores(loaded, second), expected)
    assert_close(scores(model, second), expected)


def test_new_nodes_get_the_mean_embedding(tmp_path):
    old, new = shop(tmp_path / "a"), shop(tmp_path / "b", partitions=3, shops=6)
    trained, table = (lg.nn.NodeEmbedding(data.schema, 4, "shop") for data in (old, new))
    with pytest.warns(UserWarning, match="1 'shop' node.*no learned embedding, for example 's5'"):
        table.load_state_dict(trained.state_dict())
    rows = table(new.graph.internal_ids([f"s{i}" for i in range(6)], "shop"))
    assert_close(rows, torch.cat([trained.weight, trained.weight.mean(0, keepdim=True)]))


def test_other_classes_are_refused(tmp_path):
    first, second = shop(tmp_path / "a"), shop(tmp_path / "b", labels=("dear", "free"))
    save(predictor(first), first)
    for attempt in (
        lambda: scores(predictor(second), second, ckpt_path="saved.ckpt"),
        lambda: scores(lg.NodePredictor.load_from_checkpoint("saved.ckpt"), second),
        lambda: lg.NodePredictor.load_from_checkpoint("saved.ckpt", schema=second.schema),
    ):
        with pytest.raises(lg.InputError, match="the label of n.*'cheap'.*'free'"):
            attempt()


class PlainTable(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(5, 2)

    def training_step(self, batch, _):
        return self.table(batch.input_ids["shop"]).sum()

    def predict_step(self, batch, _):
        return batch.batch_size

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_a_users_own_model_is_guarded_too(tmp_path):
    save(PlainTable(), shop(tmp_path / "a"))

    def predict(data):
        return sum(trainer().predict(PlainTable(), data, ckpt_path="saved.ckpt"))

    assert predict(shop(tmp_path / "more items", items=44)) == 44
    with pytest.raises(lg.InputError, match="'table.weight' has a row for each 'shop'"):
        predict(shop(tmp_path / "renumbered", partitions=4))
    with pytest.raises(lg.InputError, match="the label of n"):
        predict(shop(tmp_path / "relabelled", labels=("dear", "free")))


def holding(name, value):
    module = torch.nn.Module()
    if isinstance(value, torch.nn.Module | torch.nn.Parameter):
        setattr(module, name, value)
    else:
        module.register_buffer(name, value, persistent=name != "rebuilt")
    return module


@pytest.mark.parametrize(
    ("name", "make", "refused"),
    [
        ("vector", lambda: torch.nn.Parameter(torch.zeros(5)), True),
        ("columns", lambda: torch.nn.Parameter(torch.zeros(3, 5)), True),
        ("buffer", lambda: torch.zeros(5), True),
        ("listed", lambda: torch.nn.ParameterList([torch.zeros(6, 2)]), True),
        ("all_nodes", lambda: torch.nn.Embedding(45, 2), True),
        ("rebuilt", lambda: torch.zeros(5), False),
        ("attention", lambda: lg.nn.GATConv(5, 5, heads=5), False),
        ("pyg", lambda: pyg.GATConv(5, 1, heads=5), False),
        ("norm", lambda: torch.nn.BatchNorm1d(5), False),
    ],
)
def test_a_table_of_any_shape_is_refused_on_renumbered_nodes(tmp_path, name, make, refused):
    old, new = shop(tmp_path / "a").schema, shop(tmp_path / "b", partitions=4).schema
    digests = {name: ids.digest for name, ids in old.id_maps.items()}
    with pytest.raises(lg.InputError, match=name) if refused else nullcontext():
        check_rows_follow_ids(holding(name, make()), old, digests, new)


def test_a_table_on_a_subclass_of_our_stack_is_refused_too(tmp_path):
    class Net(lg.nn.GNN):
        pass

    old, new = shop(tmp_path / "a").schema, shop(tmp_path / "b", partitions=4).schema
    net, digests = Net(old), {name: ids.digest for name, ids in old.id_maps.items()}
    check_rows_follow_ids(net, old, digests, new)
    net.table = torch.nn.Parameter(torch.zeros(5, 2))
    with pytest.raises(lg.InputError, match="'table' has a row for each 'shop'"):
        check_rows_follow_ids(net, old, digests, new)


def test_batches_without_their_datamodule_are_checked_too(tmp_path):
    first, second = shop(tmp_path / "a"), shop(tmp_path / "b", partitions=4)
    save(model := predictor(first), first)
    loaded = lg.NodePredictor.load_from_checkpoint("saved.ckpt")
    assert_close(scores(loaded, second.predict_dataloader()), scores(model, first))
    with pytest.raises(lg.InputError, match="the label of n"):
        loaded(next(iter(shop(tmp_path / "c", labels=("x", "y")).val_dataloader())))


class WithSchema(PlainTable):
    def __init__(self, schema):
        super().__init__()
        self.save_hyperparameters()
        self.table = lg.nn.NodeEmbedding(schema, 2, "shop")


def test_a_schema_can_be_a_hyperparameter(tmp_path):
    data, run = shop(tmp_path), trainer(logger=True)
    run.fit(model := WithSchema(data.schema), data)
    run.save_checkpoint("saved.ckpt")
    loaded = WithSchema.load_from_checkpoint("saved.ckpt", weights_only=True)
    assert loaded.hparams.schema == data.schema
    assert_close(loaded.state_dict(), model.state_dict())


def test_a_callbacks_own_pass_moves_nothing():
    class Peek(L.Callback):
        def on_train_epoch_start(self, trainer, *_):
            next(iter(trainer.datamodule.train_dataloader()))

        on_train_batch_end = on_train_epoch_start

    batches, _ = fit(callbacks=[Peek(), saver(every_n_train_steps=1)])
    assert batches == fit()[0]
    assert fit(ckpt_path="step=8.ckpt", callbacks=[Peek()])[0] == batches[8:]
