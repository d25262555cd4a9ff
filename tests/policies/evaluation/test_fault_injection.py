"""Fault injection on an integrator, where the effect of a saturated residual policy is analytic."""

import numpy as np
import pytest

from bumpless.deploy.control.controller import ResidualPolicySpec
from bumpless.deploy.control.features import FeatureSpec
from bumpless.plant.report_text import list_cautions
from bumpless.plant.scenario.goals import Limit
from bumpless.policies.evaluation.fault_injection import (
    FAULTS,
    FaultInjectionStudy,
    FaultyNetwork,
    narrow_operate_limit,
)
from support import report_fixtures as fixtures


def run_drill(directory, limits, authority):
    """A saturated network adds 20 * `authority` to the command, so x settles at 100 * `authority`."""
    scenario, stage, manifest = fixtures.build_fixture(
        directory,
        fixtures.INTEGRATOR,
        {"push": "0.2 * x.error"},
        episode="60 s",
        actuators={"push": {"range": [-10, 10], "safe": 0}},
        limits={"x": limits},
    )
    residual_policy = ResidualPolicySpec(
        authority=[authority], features=FeatureSpec.derive_from_settling_time(12)
    )
    return FaultInjectionStudy(
        scenario, stage, manifest, residual_policy, lambda features: 0 * features[:, :1]
    ).run({"x": (0.0, 1.0)})


def list_drill_cautions(result):
    return list_cautions(fixtures.MINIMAL_REPORT | {"drill": result})


def test_a_small_authority_is_contained_at_the_analytic_extremes(tmp_path):
    result = run_drill(tmp_path, {"operate": [-8, 8], "trip": [-9, 9]}, 0.05)
    assert result["held"]
    assert result["remedies"] == []
    assert result["faults"]["saturating"]["extremes"]["x"] == pytest.approx((-5, 5), abs=0.01)
    assert all(fault["fell_back"] == 0 for fault in result["faults"].values())


def test_leaving_the_operate_limits_triggers_the_fallback(tmp_path):
    result = run_drill(tmp_path, {"operate": [-3, 3], "trip": [-9, 9]}, 0.05)
    assert result["held"]
    assert result["faults"]["saturating"]["fell_back"] == result["episodes"]
    assert result["faults"]["stuck"]["fell_back"] == 0


def test_a_reachable_trip_limit_gets_proposals_that_contain_the_faults(tmp_path):
    result = run_drill(tmp_path, {"operate": [-8.9, 8.9], "trip": [-9, 9]}, 0.1)
    assert not result["held"]
    assert result["faults"]["saturating"]["reached_trip_limit"] > 0
    # The full authority settles at 10, past the limit of 9, and half of it at 5.
    assert result["proposals"]["authority"] == {"push": 0.05}
    low, high = result["proposals"]["operate"]["x"]
    assert -8.9 < low < 0 < 1 < high < 8.9
    assert run_drill(tmp_path, {"operate": [low, high], "trip": [-9, 9]}, 0.1)["held"]
    (caution,) = list_drill_cautions(result)
    assert "x is outside its trip limits" in caution
    assert "training.authority: {push: 5%}" in caution
    assert f"limits.x.operate: [{low:g}, {high:g}]" in caution


def test_a_caution_reports_that_no_remedy_contains_the_faults(tmp_path):
    result = run_drill(tmp_path, {"trip": [-1.01, 1.01]}, 0.9)
    assert result["proposals"] == {"authority": None, "operate": None}
    assert "No remedy" in list_drill_cautions(result)[0]


def test_every_fault_type_has_its_documented_waveform():
    outputs = iter(np.linspace(0.1, 0.2, 200))
    network = FaultyNetwork(lambda features: np.full((64, 1), next(outputs)), 16, 1, 200, seed=0)
    actions = np.array([network(None) for _ in range(200)])
    faulty_outputs = dict(zip(FAULTS, actions[100:].reshape(100, 4, 16).swapaxes(0, 1), strict=True))
    assert (np.ptp(faulty_outputs["stuck"], axis=0) == 0).all()
    assert 0.1 <= faulty_outputs["stuck"].min() < faulty_outputs["stuck"].max() < 0.151
    assert (np.ptp(faulty_outputs["saturating"], axis=0) == 0).all()
    assert set(faulty_outputs["saturating"].ravel()) == set(faulty_outputs["bang_bang"].ravel()) == {-1, 1}
    assert (np.ptp(faulty_outputs["bang_bang"], axis=0) == 2).all()
    assert len(set(faulty_outputs["random"].ravel())) > 100
    assert np.abs(faulty_outputs["random"]).max() <= 1


@pytest.mark.parametrize(
    ("extremes", "expected"), [((4.03, 6.07), (2.0, 8.1)), ((-1, 6.07), (0, 8.1)), ((-1, 11), None)]
)
def test_proposed_limits_round_outwards_and_never_widen(extremes, expected):
    assert narrow_operate_limit(Limit(operate=(0, 10), trip=(-5, 15)), extremes, 0.5) == expected
