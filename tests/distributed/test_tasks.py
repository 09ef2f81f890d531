import pytest

from tests.distributed import cooperative, scenarios, tasks

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return tasks.run_all(1, "auto", tmp_path_factory.mktemp("alone"))


@pytest.mark.parametrize("case", tasks.CASES)
@pytest.mark.parametrize("function", [scenarios.plain_ddp, cooperative.cooperative_ddp])
def test_ranks_equal_one_process(alone, launch, function, case):
    results = [rank["tasks"][case] for rank in launch(function, scenarios.TASK_RANKS)]
    if function is scenarios.plain_ddp and "in-batch" in case:
        # The stated exception: an independent rank meets only its own anchors' targets.
        assert results[0]["scores"]["train/loss"] < alone[case]["scores"]["train/loss"]
    else:
        scenarios.assert_equal_to_one_process(results, alone[case])
