"""False-acceptance rates of `decide_acceptance`, on synthetic episodes whose true value is on one limit."""

import argparse
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scipy import stats
from scipy.signal import lfilter

from bumpless.plant.parsing.base_model import Document
from bumpless.plant.scenario.loader import build_scenario
from bumpless.policies.confidence import compute_segments
from bumpless.policies.evaluation.acceptance import decide_acceptance
from bumpless.policies.step_metrics import GoalResponse, Responses
from bumpless.sims.closed_loop.rollout import Rollout

EPISODE_COUNT, PERIOD_COUNT, BASELINE_COST = 1000, 20, 100.0
ZEROS, EPISODES = np.zeros(EPISODE_COUNT), np.arange(EPISODE_COUNT)
Z_95 = stats.norm.ppf(0.95)
LIMITS = {"overshoot": 0.5, "settling_time": 10, "max_error": 10, "time_in_band": 0.5}


@cache
def build_boundary_scenario():
    data = {
        "period": 1,
        "episode": PERIOD_COUNT,
        "plant": {"states": {"x": 0}, "rates": {"x": "u - x"}},
        "actuators": {"u": {"range": [0, 10], "safe": 0}},
        "sensors": {"y": {"reads": "x", "range": [0, 10]}},
        "goals": {"y": {"setpoint": 5, "tolerance": 1}},
        "accept": {"y": LIMITS, "travel": 10, "success_rate": "95%"},
    }
    return build_scenario(Document(Path("boundary.yaml"), data))


def build_trial(
    cost=-1.0, failed=ZEROS, success=ZEROS + 1, offset_counts=ZEROS, travel=ZEROS, segments=None, **goal
):
    """`cost` is relative to the baseline's. The defaults pass every test, except on a series' percentiles."""
    measures = dict.fromkeys(("offset", "final_error", "max_error", "integrated_error"), ZEROS)
    measures |= {"overshoot": ZEROS[:0], "settling_time": ZEROS[:0], "time_in_band": ZEROS + 1}
    episodes = {"overshoot": EPISODES[:0], "settling_time": EPISODES[:0]} | goal.pop("hold_episodes", {})
    response = GoalResponse(
        **measures | {name: episodes[name] * 0.0 for name in episodes} | goal, hold_episodes=episodes
    )
    costs = BASELINE_COST + cost + ZEROS
    return SimpleNamespace(
        rollout=Rollout(costs, ZEROS, ZEROS, failed > 0, ZEROS > 0, {}),
        responses=Responses({"y": response}, {"u": travel}, success, ZEROS + 1, offset_counts),
        cost=costs.mean(),
        trip_count=0,
        segments=segments,
    )


def is_accepted(baseline=None, must_win=True, **policy):
    baseline = build_trial(**{"cost": 0.0} | (baseline or {}))
    return decide_acceptance(build_boundary_scenario(), build_trial(**policy), baseline, must_win).accepted


def draw_normal(random):
    return random.normal(size=EPISODE_COUNT)


def draw_events(random, probability):
    return 1.0 * (random.random(EPISODE_COUNT) < probability)


def draw_lognormal(random, sigma):
    """With mean 0."""
    return random.lognormal(0, sigma, EPISODE_COUNT) - np.exp(sigma**2 / 2)


def draw_series_means(random, length, correlation_time):
    """Standard normal means of overlapping episodes of an AR(1) series. Times are in episodes."""
    pole = np.exp(-1 / (correlation_time * PERIOD_COUNT)) if correlation_time else 0.0
    warm_up = 20 * PERIOD_COUNT
    series = lfilter([1], [1, -pole], random.normal(size=warm_up + round(length * PERIOD_COUNT)))[warm_up:]
    deviation = np.linalg.norm(np.convolve(pole ** np.arange(warm_up), np.ones(PERIOD_COUNT)))
    means = np.convolve(series, np.ones(PERIOD_COUNT), "valid") / deviation
    starts = random.integers(0, len(means), EPISODE_COUNT)
    return means[starts], compute_segments(starts, PERIOD_COUNT)


def try_tripping_baseline(random):
    tripped = draw_events(random, 0.02)
    return is_accepted({"cost": 5 * tripped, "failed": tripped}, cost=0.1 + 3 * draw_normal(random))


def try_series_cost(random, length, correlation_time, skewed=False):
    means, segments = draw_series_means(random, length, correlation_time)
    return is_accepted(cost=np.exp(means / 2) - np.exp(1 / 8) if skewed else means, segments=segments)


def try_series_percentile(random, length, correlation_time):
    means, segments = draw_series_means(random, length, correlation_time)
    return is_accepted(max_error=LIMITS["max_error"] + means - Z_95, segments=segments)


def try_step_percentile(random, measure, plant_fraction):
    """One to nine steps an episode. `plant_fraction` of their variance is common to the episode."""
    episodes = np.repeat(EPISODES, random.integers(1, 10, EPISODE_COUNT))
    values = np.sqrt(plant_fraction) * draw_normal(random)[episodes]
    values += np.sqrt(1 - plant_fraction) * random.normal(size=len(episodes))
    values = LIMITS[measure] * (1 + 0.1 * (values - Z_95))
    return is_accepted(**{measure: values}, hold_episodes={measure: episodes})


CASES = {
    "cost, normal": lambda random: is_accepted(cost=draw_normal(random)),
    "cost, lognormal (sigma 1.5)": lambda random: is_accepted(cost=draw_lognormal(random, 1.5)),
    "cost, 1% of episodes 30 deviations worse": lambda random: is_accepted(
        cost=draw_normal(random) + 30 * (draw_events(random, 0.01) - 0.01)
    ),
    "cost, baseline trips in 2%": try_tripping_baseline,
    "baseline alone, 1% above, normal": lambda random: is_accepted(
        must_win=False, cost=1 + 10 * draw_normal(random)
    ),
    "baseline alone, 1% above, lognormal (sigma 1.5)": lambda random: is_accepted(
        must_win=False, cost=1 + draw_lognormal(random, 1.5)
    ),
    "offsets, 1% against 0%": lambda random: is_accepted(offset_counts=draw_events(random, 0.01)),
    "offsets, 31% against 30%": lambda random: is_accepted(
        {"offset_counts": draw_events(random, 0.3)}, offset_counts=draw_events(random, 0.31)
    ),
    "goal held, median of 10 tolerances": lambda random: is_accepted(final_error=10 + draw_normal(random)),
    "goal held, 5% of holds": lambda random: is_accepted(offset=1 + 0.1 * (draw_normal(random) + Z_95)),
    "success rate 95%": lambda random: is_accepted(success=draw_events(random, 0.95)),
    "largest error": lambda random: is_accepted(max_error=10 + draw_normal(random) - Z_95),
    "time in band": lambda random: is_accepted(time_in_band=0.5 + 0.05 * (draw_normal(random) + Z_95)),
    "travel": lambda random: is_accepted(travel=10 + draw_normal(random) - Z_95),
    "overshoot, alike within an episode": partial(try_step_percentile, measure="overshoot", plant_fraction=1),
    "settling time, half alike": partial(try_step_percentile, measure="settling_time", plant_fraction=0.5),
    "series cost, 4.5 episodes long": partial(try_series_cost, length=4.5, correlation_time=0),
    "series cost, 9 long": partial(try_series_cost, length=9, correlation_time=0),
    "series cost, 9 long, skewed": partial(try_series_cost, length=9, correlation_time=0, skewed=True),
    "series cost, 9 long, correlated for 1": partial(try_series_cost, length=9, correlation_time=1),
    "series cost, 40 long, correlated for 3": partial(try_series_cost, length=40, correlation_time=3),
    "series percentile, 4.5 long": partial(try_series_percentile, length=4.5, correlation_time=0),
    "series percentile, 9 long, correlated for 1": partial(
        try_series_percentile, length=9, correlation_time=1
    ),
    "series percentile, 40 long, correlated for 3": partial(
        try_series_percentile, length=40, correlation_time=3
    ),
}


def count_acceptances(name, repetition_count):
    random = np.random.default_rng([0, *name.encode()])
    return sum(CASES[name](random) for _ in range(repetition_count))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repetition_count", nargs="?", type=int, default=4000, help="default: 4000")
    repetition_count = parser.parse_args().repetition_count
    for name in CASES:
        print(f"| {name} | {count_acceptances(name, repetition_count) / repetition_count:.2%} |", flush=True)
