import logging

import pytest


@pytest.fixture(autouse=True)
def _restore_logging():
    yield
    log = logging.getLogger("lightning_gnn")
    log.handlers, log.propagate = [], True
