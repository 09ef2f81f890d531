import time

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger

import lightning_gnn as lg
from tests.helpers import datamodule, homogeneous, predictor, trainer


class Slow(L.Callback):
    def on_train_batch_start(self, *_):
        time.sleep(0.1)


def test_the_monitor_tells_a_slow_loader_from_a_slow_model(tmp_path):
    def logged(callbacks, **options):
        graph = homogeneous(x=lg.CachedStore(torch.ones(200, 6), 9999))
        data = datamodule(
            graph, batch_size=10, placement=lg.Placement(cpu_cache_bytes=9999), **options
        )
        logger, monitor = CSVLogger(tmp_path), lg.SpeedMonitor(every=3)
        trainer(callbacks=[*callbacks, monitor], logger=logger).fit(predictor(data), data)
        with open(f"{logger.log_dir}/metrics.csv") as file:
            assert "speed/data_wait" in file.readline()
        return monitor.latest

    logged([])  # compiles the kernels, which would count as time in the model
    starved, fed = logged([], after_fetch=lambda _: time.sleep(0.1), prefetch=0), logged([Slow()])
    assert starved["speed/data_wait"] > 0.5 > 0.2 > fed["speed/data_wait"]
    assert 10 < fed["speed/seeds_per_second"] < 100
    assert 0 < fed["speed/cpu_cache_hit_rate"] < 1


def test_the_profiler_shows_the_stages():
    with torch.profiler.profile() as profile:
        next(iter(datamodule(homogeneous(), overlap=False).train_dataloader()))
    names = {event.name for event in profile.events()}
    assert {"lightning_gnn.sample", "lightning_gnn.fetch", "lightning_gnn.wait"} <= names
