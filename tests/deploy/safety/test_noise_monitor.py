"""A reading that loses its own noise is frozen: each threshold from both sides."""

import numpy as np
import pytest

from bumpless.deploy.safety.noise_monitor import NoiseMonitor
from bumpless.deploy.safety.status_codes import OperatorRequest
from support import deploy_fixtures as fixtures
from support.decision_harness import GUARD, NAN, DecisionHarness

QUANTUM = 2**-10  # Its multiples are exact in float32.
MANIFEST = fixtures.create_manifest({"sensors.ambient.range": [-10, 40]})


def create_readings(sign_change_count=40, amplitude_quanta=8, ramp_cycles=0, last=10):
    """Readings that end at `last`, and whose second difference alternates by `amplitude_quanta`."""
    changes = 1 + amplitude_quanta * (np.arange(sign_change_count + 2)[::-1] % 2)
    readings = QUANTUM * np.cumsum([0, changes[0], *changes, *[1] * ramp_cycles])
    return [*(readings - readings[-1] + last)]


def run_monitor(readings, enabled=(True, True, True)):
    """Give every sensor `readings`, [cycles] or [cycles, batch]. Returns [cycles, batch, sensors]."""
    readings = np.float32(readings).reshape(len(readings), -1, 1).repeat(3, axis=2)
    monitor, alarms = NoiseMonitor(MANIFEST, enabled), []
    memory = monitor.create_memory(readings.shape[1])
    for measured in readings:
        memory, frozen = monitor.check_noise(memory, measured)
        alarms.append(frozen)
    return np.array(alarms)


def is_freeze_detected(readings):
    """Whether `ambient` raises the alarm when its last reading repeats."""
    return run_monitor(readings + readings[-1:] * 8)[:, 0, 2].any()


def test_the_fifth_repeat_raises_the_alarm_which_lasts_until_the_reading_changes():
    alarms = run_monitor(create_readings() + [10] * 300 + [10.5], enabled=(True, False, True))[:, 0]
    assert alarms[-301:, 0].tolist() == [False] * 4 + [True] * 296 + [False]
    assert alarms.sum(axis=0).tolist() == [296, 0, 296]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        # The score is 1 - (11/12)^n, which passes 0.5 at n = 8.
        ({"sign_change_count": 7}, False),
        ({"sign_change_count": 8}, True),
        ({"amplitude_quanta": 7}, False),
        ({"amplitude_quanta": 8}, True),
        # A peak of 1 - (11/12)^40 decays to 0.5 in ln(0.5 / 0.9692) / ln(0.997) = 220.3 cycles.
        ({"ramp_cycles": 220}, True),
        ({"ramp_cycles": 221}, False),
    ],
)
def test_the_noise_must_have_been_sustained_large_and_recent(options, expected):
    assert is_freeze_detected(create_readings(**options)) == expected


@pytest.mark.parametrize(
    ("last", "expected"),
    [(-9.75, False), (-9.74, True), (0, False), (1, True), (39.74, True), (39.75, False)],
)
def test_a_reading_clamped_at_zero_or_at_an_end_of_its_span_is_not_frozen(last, expected):
    assert is_freeze_detected(create_readings(amplitude_quanta=16, last=last)) == expected


@pytest.mark.parametrize("curvatures", [[64], [64, 0, -64, 0], [64, -1], [-64, 1]])
def test_smooth_curvature_or_a_small_sign_change_is_not_noise(curvatures):
    changes = 1 + np.cumsum(np.resize([0, *curvatures * 40], 40))
    assert not is_freeze_detected([*(10 + QUANTUM / 16 * np.cumsum([0, 1, *changes]))])


def test_nan_is_neither_a_repeat_nor_a_loss_of_the_noise_history():
    alarms = run_monitor(create_readings() + [NAN] * 10 + [10] * 6)[:, 0, 0]
    assert np.flatnonzero(alarms).tolist() == [len(alarms) - 1]


def test_the_monitor_keeps_no_reference_to_the_caller_s_array():
    monitor, measured = NoiseMonitor(MANIFEST, [True] * 3), np.float32([[10, 40, 20]])
    memory, _ = monitor.check_noise(monitor.create_memory(1), measured)
    measured[:] = 0
    assert memory.previous.tolist() == [[10, 40, 20]]


def test_white_noise_raises_the_alarm_only_in_the_plants_that_freeze():
    readings = np.random.default_rng(0).normal(10, 0.01, (400, 40))
    readings[300:, ::2] = readings[299, ::2]
    expected = np.zeros((400, 40), bool)
    expected[304:, ::2] = True
    np.testing.assert_array_equal(run_monitor(readings)[..., 0], expected)


@pytest.mark.parametrize("noise_quanta", [0.3, 1, 3])
def test_a_quantized_reading_may_repeat(noise_quanta):
    quanta = np.random.default_rng(0).normal(0, noise_quanta, (300, 40)).round()
    quanta[250:] = 0
    assert not run_monitor(10 + 0.01 * quanta).any()


@pytest.mark.parametrize("plant", [None, {"sensors.temperature.frozen": 100}])
@pytest.mark.parametrize(("name", "expected"), [("level", "AAAAhhhtt"), ("ambient", "AAAAhhhff")])
def test_a_frozen_sensor_holds_and_then_trips_only_if_it_is_critical(name, expected, plant):
    harness = DecisionHarness(plant, guard=GUARD | {"noisy_sensors": [name]})
    assert {harness.step(**{name: reading}) for reading in create_readings()} == {"A"}
    assert (harness.run_cycles(9, **{name: 10}), harness.cause) == (expected, f"{name} is frozen")
    assert harness.step(operator_request=OperatorRequest.RESET, **{name: 10}) == expected[-1]


def test_a_declared_frozen_time_applies_beside_the_noise_monitor():
    harness = DecisionHarness({"sensors.level.frozen": 1}, guard=GUARD | {"noisy_sensors": ["ambient"]})
    assert harness.run_cycles(6, level=11) == "AAAAAh"
