import numpy as np
import pytest
from torch.testing import assert_close

from tests.distributed import cooperative, scenarios, tasks

pytestmark = pytest.mark.xdist_group("ranks")
FUNCTIONS = [scenarios.plain_ddp, cooperative.cooperative_ddp]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return tasks.run_all(1, "auto", tmp_path_factory.mktemp("alone"))


@pytest.mark.parametrize("case", tasks.CASES)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_ranks_equal_one_process(alone, launch, function, case):
    results = [rank["tasks"][case] for rank in launch(function, scenarios.TASK_RANKS)]
    if function is scenarios.plain_ddp and "in-batch" in case:
        # The stated exception: an independent rank meets only its own anchors' targets.
        assert results[0]["scores"]["train/loss"] < alone[case]["scores"]["train/loss"]
    else:
        scenarios.assert_equal_to_one_process(whole(results), alone[case])


def whole(results):
    """After a cooperative run, only rank 0 has all of a table. The others' parts must match it."""
    first = results[0]["weights"]
    for weights in (result["weights"] for result in results):
        for prefix in [key.removesuffix("owned") for key in weights if key.endswith(".owned")]:
            owned = weights.pop(f"{prefix}owned")
            for key in (prefix + name for name in ("weight", "exp_avg", "exp_avg_sq", "steps")):
                assert weights[key].equal(first[key][owned])
                weights[key] = first[key]
    return results


def test_cooperative_ranks_hold_each_row_once(alone, launch):
    ranks = launch(cooperative.cooperative_ddp, scenarios.TASK_RANKS)
    held = np.array([rank["tasks"]["sharded"]["held"] for rank in ranks])
    assert held.sum(0).tolist() == alone["sharded"]["held"] == [25, 30]
    assert held.min() > 0


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_tables_checkpoint_resumes_at_any_world_size(alone, launch, function, tmp_path):
    ranks = [rank["tasks"] for rank in launch(function, scenarios.TASK_RANKS)]
    resumed = [
        *whole([rank["resumed"] for rank in ranks]),
        tasks.resume(1, "auto", tmp_path, ranks[0]["checkpoint"]),
    ]
    for result in resumed:
        assert_close(result["weights"], alone["sharded"]["weights"], **scenarios.TIGHT)


def test_workers_work_in_plain_ddp_and_are_refused_in_cooperative_mode(alone, launch):
    plain, together = (launch(function, scenarios.TASK_RANKS) for function in FUNCTIONS)
    scenarios.assert_equal_to_one_process([r["tasks"]["workers"] for r in plain], alone["workers"])
    assert all("does not support num_workers" in rank["refused"] for rank in together)


@pytest.mark.parametrize("name", ["shadow", "ppr", "walks"])
def test_subgraphs_work_in_plain_ddp_and_are_refused_in_cooperative_mode(alone, launch, name):
    plain, together = (launch(function, scenarios.TASK_RANKS) for function in FUNCTIONS)
    results = [rank["tasks"]["subgraphs"][name] for rank in plain]
    scenarios.assert_equal_to_one_process(results, alone["subgraphs"][name])
    assert all("supports_cooperation" in rank["refused subgraphs"][name] for rank in together)
