import atexit
import gc
import logging
import os
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests import shortcuts, speeds
from tests.versions import triton_lack

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
# With more ranks than cores, a thread of gloo's that preempts another spins on that one's lock.
# Threads and processes inherit this policy, under which they do not preempt on waking.
with suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# An idle thread of OpenMP or OpenBLAS would spin, on the core that the other worker needs.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_configure(config):
    if config.getoption("numprocesses", None) and not hasattr(config, "workerinput"):
        return  # xdist's controller, which runs no test
    gc.disable()  # until all is imported
    import torch

    # Triton reads this when it is imported, and Lightning imports it.
    if not torch.cuda.is_available() and not triton_lack():
        os.environ["TRITON_INTERPRET"] = "1"
    shortcuts.install()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    speeds.mark_and_order(items)


def pytest_collection_finish():
    gc.freeze()  # so that no later collection walks the modules
    gc.enable()
    atexit.register(gc.unfreeze)  # or Triton reports the frozen objects as leaks


@pytest.fixture(scope="session", autouse=True)
def _loaded_builder(tmp_path_factory):
    """A build is a fork, which inherits the kernels that are loaded here and saves a second."""
    from tests.helpers import load_builder

    load_builder(tmp_path_factory.mktemp("builder"))


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    import torch

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    yield
    log = logging.getLogger("lightning_gnn")  # which the command line sets up
    log.handlers, log.propagate = [], True


@pytest.fixture
def real_data():
    if not os.environ.get("LIGHTNING_GNN_DATA"):
        pytest.skip("LIGHTNING_GNN_DATA is not set")
    return Path(os.environ["LIGHTNING_GNN_DATA"])
