"""Every acceptance check has its nominal confidence, and accepts a policy just inside its limit."""

import runpy

import numpy as np
import pytest
from scipy import stats

from bumpless.policies.confidence import compute_quantile_bound, compute_rate_bound
from bumpless.policies.evaluation.acceptance import decide_acceptance
from support.paths import REPOSITORY_ROOT

BENCHMARK = runpy.run_path(str(REPOSITORY_ROOT / "benchmarks/acceptance_confidence.py"))
is_accepted, build_trial = BENCHMARK["is_accepted"], BENCHMARK["build_trial"]
INDICES = np.arange(1000)
NOISE = stats.norm.ppf((INDICES * 387 % 1000 + 0.5) / 1000)


def test_false_acceptance_at_each_limit_is_at_most_the_nominal_rate():
    repetitions = 150
    counts = {name: BENCHMARK["count_acceptances"](name, repetitions) for name in BENCHMARK["CASES"]}
    assert max(counts.values()) <= stats.binom.ppf(0.99, repetitions, 0.025), counts
    assert 0 < sum(counts.values()) <= 0.025 * repetitions * len(counts)


@pytest.mark.parametrize(
    "policy",
    [
        {"cost": NOISE - 0.1},
        {"cost": NOISE - 0.5, "segments": INDICES // 125},
        {"cost": NOISE + 0.8, "must_win": False},
        {"success": 1.0 * (INDICES >= 36)},
        {"max_error": 10 + NOISE - 1.9},
        {"offset_counts": 1.0 * (INDICES < 1)},
        {"final_error": 9.8 + NOISE},
    ],
)
def test_a_policy_just_inside_a_limit_is_accepted(policy):
    assert is_accepted(**policy)


def test_the_bounds_match_the_tables():
    assert compute_rate_bound(np.zeros(1000)) == pytest.approx(1 - 0.025**0.001)
    assert compute_rate_bound(1.0 * (INDICES < 50)) == pytest.approx(
        stats.binomtest(50, 1000).proportion_ci().high
    )
    # 0.95^71 > 0.025 > 0.95^72: the largest of 72 samples is the first that bounds the 95th percentile.
    assert [compute_quantile_bound(1.0 * INDICES[:n], INDICES[:n], 0.95) for n in (71, 72)] == [np.inf, 71]
    assert compute_quantile_bound(1.0 * INDICES, INDICES // 20, 0.95) == np.inf


@pytest.mark.parametrize("constant", [0, -100, 1e6])
def test_the_baseline_alone_must_be_within_its_allowance_for_any_cost_offset(constant):
    def is_close(excess):
        trials = build_trial(cost=excess + constant), build_trial(cost=constant)
        for trial in trials:
            object.__setattr__(trial.rollout, "cost_floor", constant)
        return decide_acceptance(BENCHMARK["build_boundary_scenario"](), *trials, must_win=False).accepted

    assert is_close(0.5 + NOISE)
    assert not is_close(1.5 + NOISE)
    assert not is_close(np.where(INDICES < 2, 15_000.0, 0.0))  # 1.3 times the cost, with a wide interval.


def test_a_saving_in_only_one_segment_of_the_series_is_not_significant():
    cost = np.where(INDICES < 200, -1.0, 0.05)
    assert is_accepted(cost=cost)
    assert not is_accepted(cost=cost, segments=INDICES // 200)


@pytest.mark.parametrize(("cost_difference", "expected"), [(-0.1, True), (0.1, False)])
def test_two_costly_baseline_trips_do_not_change_the_verdict(cost_difference, expected):
    tripped = 1.0 * (INDICES < 2)
    assert (
        is_accepted({"cost": 300 * tripped, "failed": tripped}, cost=cost_difference + 0.01 * NOISE)
        == expected
    )


@pytest.mark.parametrize(
    ("measures", "reason"),
    [
        (
            {"final_error": 47 + NOISE},
            "y is not held: the median error at the end of a hold is 47 tolerances",
        ),
        ({"offset": 3 + 0.1 * NOISE}, "no goal is held"),
    ],
)
def test_a_lower_cost_is_rejected_if_the_goals_are_not_held(measures, reason):
    judgement = decide_acceptance(
        BENCHMARK["build_boundary_scenario"](), build_trial(**measures), build_trial(cost=50.0)
    )
    assert not judgement.accepted
    assert [text[: len(reason)] for text in judgement.reasons] == [reason]
