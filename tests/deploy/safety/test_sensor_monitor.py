"""Spikes, frozen readings and critical signals: each threshold from both sides."""

import numpy as np
import pytest

from bumpless.deploy.control.control_laws import LinearInputRows
from bumpless.deploy.safety.sensor_monitor import find_critical_signals
from support import deploy_fixtures as fixtures
from support.decision_harness import NAN, DecisionHarness


def test_the_spike_threshold_grows_with_the_age_of_the_last_valid_reading():
    plant = {"sensors.level.spike": 1}
    assert DecisionHarness(plant).step(11) + DecisionHarness(plant).step(9) == "AA"
    assert DecisionHarness(plant).run_cycles(3, level=11.01) == "hAA"
    assert DecisionHarness(plant).run_cycles(4, level=7.5) == "hhAA"
    harness = DecisionHarness(plant)
    assert harness.step(ambient=NAN) + harness.step(11.5) + harness.step(NAN, ambient=NAN) == "hhh"
    assert harness.memory.process.sensors.age.tolist() == [[2, 0, 1]]


def test_simultaneous_invalid_readings_are_all_replaced():
    harness = DecisionHarness({"sensors.level.spike": 1})
    harness.step(14, ambient=NAN)
    assert harness.policy.input_history[-1][0].tolist() == [[10, 40, 20]]


def test_frozen_counts_periods_without_change():
    harness = DecisionHarness({"sensors.level.frozen": 1})
    assert harness.run_cycles(7, level=11) + harness.step(11.01) == "AAAAAhhA"
    assert harness.run_cycles(5, level=11.01) == "AAAAh"


@pytest.mark.parametrize(("move", "states"), [(0.49, "AAAA"), (0.51, "AAhh")])
def test_a_quantized_reading_is_frozen_only_once_a_command_has_moved(move, states):
    harness = DecisionHarness(
        {"sensors.level": {"frozen": 0.4, "resolution": 0.1}, "actuators.pump.max_rate": 10}
    )
    harness.policy.command_override = lambda _: np.float32([[5, 40]])
    assert harness.step() + harness.run_cycles(20, level=11) == "A" * 21
    harness.policy.command_override = lambda _: np.float32([[5 - move, 40]])
    assert harness.run_cycles(4, level=11) == states


def test_the_signals_that_a_linear_fallback_needs_are_read_from_its_matrices():
    manifest = fixtures.create_manifest({"limits": None, "derived.lift": "temperature - ambient"})
    rows = LinearInputRows.build_layout(manifest, 2)

    def find_critical(update=None, start=None):
        law = {"type": "pid", "signal_origin": [0] * 4, "setpoint_origin": [0, 0], "command_origin": [0, 0]}
        law["error_cap"] = [1] * 4
        law["start"] = [[float(row == start), 0] for row in range(6)]
        law["update"] = [[0, float(row == update), 0, 0] for row in range(rows.state.stop)]
        return find_critical_signals(
            type(manifest).model_validate(manifest.model_dump(mode="json") | {"fallback": law})
        )

    assert find_critical() == find_critical(rows.applied.start) == find_critical(start=4) == set()
    assert (
        find_critical(rows.signal.start + 2)
        == find_critical(rows.change.start + 2)
        == find_critical(start=2)
        == {"ambient"}
    )
    assert find_critical(rows.error.start) == find_critical(rows.integrand.start) == {"level"}
    assert find_critical(rows.signal.start + 3) == {"lift", "temperature", "ambient"}
    assert find_critical_signals(fixtures.create_manifest({"limits": None})) == {"level"}
