"""W ranks with batch size B against one process with batch size W times B."""

import pytest
from torch.testing import assert_close

from tests.distributed import scenarios
from tests.helpers import heterogeneous, predictor
from tests.processes import run_ranks

LAUNCHES = [(scenarios.plain_ddp, size) for size in (2, 3, 4)]
TIGHT = {"rtol": 0, "atol": 1e-9}


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return scenarios.run_all(1, "auto", tmp_path_factory.mktemp("single"))


@pytest.fixture(scope="module", params=LAUNCHES, ids=lambda p: f"{p[0].__name__}-{p[1]}")
def ranks(request, tmp_path_factory):
    return run_ranks(*request.param, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("case", scenarios.CASES)
def test_ranks_equal_one_process(single, ranks, case):
    expected, results = single[case], [rank[case] for rank in ranks]
    for result in results:
        assert_close(result["gradients"], expected["gradients"], **TIGHT)
        assert_close(result["weights"], expected["weights"], **TIGHT)
        assert result["scores"] == pytest.approx(expected["scores"], abs=1e-6)
        assert 2 * result["steps"] == len(result["seeds"]) == len(expected["seeds"])
    for step, seeds in enumerate(expected["seeds"]):
        assert sorted(s for result in results for s in result["seeds"][step]) == sorted(seeds)
    assert sum(len(result["outputs"]) for result in results) == len(expected["outputs"])
    outputs = {key: row for result in results for key, row in result["outputs"].items()}
    assert_close(outputs, expected["outputs"], **TIGHT)


def test_some_batches_were_empty(ranks):
    assert [len(rank["homogeneous-sage"]["seeds"][-1]) for rank in ranks[:2]] == [1, 0]


def test_resuming_in_mid_epoch(single, ranks):
    for rank in ranks:
        assert rank["resumed"]["seeds"] == rank["whole"]["seeds"][6:]
        assert_close(rank["resumed"]["weights"], single["whole"]["weights"], **TIGHT)


def test_resuming_at_another_world_size(single, ranks):
    alone = scenarios.train(1, "auto", heterogeneous(), predictor, ckpt_path=ranks[0]["checkpoint"])
    assert_close(alone["weights"], single["whole"]["weights"], **TIGHT)


def test_every_rank_refuses_before_the_first_step(ranks):
    for rank in ranks:
        seed, dataset, sampler, empty = rank["refusals"]
        assert f"disagree on seed: rank 0 has 0 and rank {len(ranks) - 1} has 1" in seed
        assert "disagree on the dataset" in dataset
        assert "disagree on the sampler" in sampler
        assert "train split of ['node'] is empty" in empty
