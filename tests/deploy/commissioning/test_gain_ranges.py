"""The wiring check compares each response with the scenario's own range of gains."""

import pytest

from bumpless.api import check_wiring
from bumpless.sims.gain_ranges import add_gain_ranges
from bumpless.sims.stage_resolver import resolve_stages
from bumpless.sims.step_response import measure_step_responses
from support import deploy_fixtures as fixtures
from support.commissioning_fixtures import RESPONSES, install_virtual_plant, save_policy


def test_gain_ranges_cover_parameters_and_operating_points():
    changes = {
        "parameters": {"gain": {"value": 2, "vary": [1.5, 9]}},
        "plant.rates.h": "gain * pump - h",
        "plant.rates.warmth": "heater**2 / 50 - warmth",
        "goals.temperature.setpoint": [8, 92],
    }
    scenario = fixtures.create_scenario(changes)
    stage = resolve_stages(scenario)[-1]
    responses = add_gain_ranges(scenario, stage, measure_step_responses(scenario, stage))
    assert responses["pump"].gain_ranges[0] == pytest.approx((1.5 / 2, 9 / 2), rel=0.02)
    # A step of d from u changes u^2 by d (2 u + d), and u is 20, 50 and 67.8 at the setpoints 8, 50 and 92.
    nominal = 100 + responses["heater"].size
    assert responses["heater"].gain_ranges[1] == pytest.approx((35 / nominal, 140.6 / nominal), rel=0.02)


@pytest.mark.parametrize(("gain_ranges", "kinds"), [([], ["units"]), ([(0.5, 4)] * 3, [])])
def test_gain_within_the_scenario_range_is_not_a_fault(monkeypatch, tmp_path, gain_ranges, kinds):
    responses = RESPONSES | {"heater": RESPONSES["heater"] | {"gain_ranges": gain_ranges}}
    install_virtual_plant(
        monkeypatch,
        fixtures.create_equipment_file(),
        fixtures.create_scenario({"plant.rates.warmth": "4 * heater - 120 - warmth"}),
    )
    policy = save_policy(tmp_path / "policy.onnx", step_responses=responses)
    result = check_wiring(policy, fixtures.create_equipment_file(), go_ahead=lambda _: True)
    assert [fault["kind"] for fault in result["mistakes"]] == kinds
