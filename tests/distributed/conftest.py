import functools

import pytest

from tests.distributed import cooperative, scenarios
from tests.processes import run_ranks


@pytest.fixture(scope="session")
def single(tmp_path_factory):
    folder = tmp_path_factory.mktemp("single")
    return scenarios.run_all(1, "auto", folder) | cooperative.run_extras(1, "auto", folder)


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    """Each launch runs once, for all the tests that read its results."""

    @functools.cache
    def once(function, size):
        try:
            return run_ranks(function, size, tmp_path_factory.mktemp("ranks"))
        except AssertionError as error:
            return str(error)

    def results(function, size):
        if isinstance(outcome := once(function, size), str):
            pytest.fail(outcome, pytrace=False)
        return outcome

    return results
