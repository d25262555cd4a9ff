"""A sensor that does not follow the commands: each threshold from both sides, with fixed models."""

import numpy as np
import pytest

from bumpless.deploy.safety.response_monitor import UNBOUNDED, ResponseModel, ResponseMonitor
from bumpless.deploy.safety.status_codes import OperatorRequest
from support import deploy_fixtures as fixtures
from support.decision_harness import GUARD, NAN, DecisionHarness

MANIFEST = fixtures.create_manifest()
INPUT_NAMES = ("level", "temperature", "ambient", "pump", "heater")


def create_model(sensor="level", regressors=("pump",), **channel):
    """The residual of `sensor` is the sum of the changes of `regressors`."""
    weights = [
        [float(row in regressors and column == sensor) for column in INPUT_NAMES[:3]] for row in INPUT_NAMES
    ]
    channel = {"decay": 1, "band": 0.25, "threshold": 1, "arming_cycles": 0, "warm_up_cycles": 0} | channel
    channel = {"residual_index": 0, "confirmation_cycles": 1, "latch_cycles": 99} | channel
    channel |= {key: [channel[key]] * 3 for key in ("band", "threshold")}
    return {"feature_decay": [0, 0.5], "weights": [weights + [[0] * 3] * 5], "channels": [channel]}


def run_monitor(pump, level=10, valid=True, engaged=True, manifest=MANIFEST, **channel):
    """Arguments are per cycle, or constant. Returns the alarm of `level` as a digit per cycle."""
    monitor, alarms = ResponseMonitor(manifest, ResponseModel(**create_model(**channel))), ""
    memory = monitor.create_memory(1)
    for command, reading, is_valid, is_engaged in np.broadcast(pump, level, valid, engaged):
        inputs = np.float32([[reading, 40, 20]]), np.float32([[command, 40]]), np.bool_([is_engaged])
        memory, unresponsive = monitor.check_response(memory, *inputs, np.bool_([[is_valid] * 3]))
        assert not unresponsive[0, 1:].any()
        alarms += str(int(unresponsive[0, 0]))
    return alarms


def test_the_evidence_is_the_increments_through_two_first_order_filters():
    random = np.random.default_rng(0)
    inputs, weights = random.normal(size=(30, 4, 5)).astype(np.float32), random.normal(size=(2, 2, 5, 3))
    feature_decays, channel_decays = [0, 0.8], {1: 0.9, 0: 0.5}
    template = create_model(band=UNBOUNDED)["channels"][0]
    channels = [template | {"residual_index": key, "decay": value} for key, value in channel_decays.items()]
    model = ResponseModel(
        feature_decay=feature_decays, weights=weights.reshape(2, 10, 3).tolist(), channels=channels
    )
    monitor = ResponseMonitor(MANIFEST, model)
    memory, engaged = monitor.create_memory(4), np.ones(4, bool)
    for row in inputs:
        memory, unresponsive = monitor.check_response(
            memory, row[:, :3], row[:, 3:], engaged, engaged[:, None]
        )

    # The two filters in series have the impulse response (a^(n+1) - b^(n+1)) / (a - b).
    increments, powers = np.diff(inputs, axis=0), np.arange(29, 0, -1)
    impulses = [[(a**powers - b**powers) / (a - b) for b in feature_decays] for a in channel_decays.values()]
    expected = np.einsum("cft,tbi,cfis->bcs", impulses, increments, weights[[*channel_decays]])
    np.testing.assert_allclose(memory.evidence, expected, atol=1e-4)
    np.testing.assert_array_equal(unresponsive, (abs(expected) > 1).any(axis=1))


@pytest.mark.parametrize(("pump", "expected"), [(6, "00"), (6.01, "01"), (4, "00"), (3.99, "01")])
def test_the_evidence_must_exceed_the_threshold_in_either_direction(pump, expected):
    assert run_monitor([5, pump]) == expected


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        ([10, 10.25, 9.75, 10], "0001"),
        ([10, 10.125, 10.25, 10.26], "0000"),
        ([10, 9.74, 9.74, 9.74], "0000"),
        ([11, 10, 10.25, 10.25], "0000"),
    ],
)
def test_evidence_restarts_when_the_reading_s_net_change_leaves_the_band(level, expected):
    assert run_monitor([5, 5.4, 5.8, 6.2], level) == expected


def test_the_band_is_centred_on_the_reading_that_last_left_it():
    assert run_monitor([5, 5, 5, 7], [10, 11, 11.25, 10.75]) == "0001"


def test_an_angle_that_wraps_stays_in_its_band():
    manifest = fixtures.create_manifest({"sensors.level": {"unit": "deg", "range": [0, 360], "wraps": True}})
    assert run_monitor([5, 7], [359.9, 0.1], manifest=manifest) == "01"
    assert run_monitor([5, 205], manifest=manifest, threshold=199) == "01"


def test_evidence_accumulates_only_after_the_warm_up():
    pump = 2 * np.arange(9)
    assert run_monitor(pump, warm_up_cycles=2) == "001111111"
    assert run_monitor(pump, valid=pump != 8, warm_up_cycles=2) == "001100011"
    assert run_monitor(pump, level=10 + (pump >= 8), warm_up_cycles=2) == "001100011"


def test_arming_precedes_the_warm_up_and_restarts_only_out_of_control():
    pump, timing = 2 * np.arange(9), {"arming_cycles": 2, "warm_up_cycles": 1}
    assert run_monitor(pump, **timing) == "000111111"
    assert run_monitor(pump, valid=pump != 8, **timing) == "000100111"
    assert run_monitor(pump, engaged=pump != 8, **timing) == "000100001"


def test_the_alarm_needs_consecutive_cycles_above_the_threshold():
    assert run_monitor([5, 7, 7, 5, 7, 7, 7, 7, 5], confirmation_cycles=3) == "000000110"


def test_a_latched_count_continues_until_the_reading_moves():
    timing = {"confirmation_cycles": 4, "latch_cycles": 2}
    assert run_monitor([5, 7, 5, 5, 5, 5], **timing) == "000000"
    assert run_monitor([5, 7, 7, 5, 5, 5, 5], [10] * 6 + [11], **timing) == "0000110"


def test_an_invalid_cycle_ends_a_count_but_not_a_confirmed_alarm():
    timing = {"confirmation_cycles": 3, "latch_cycles": 1}
    assert run_monitor([5, 7, 7, 7, 7, 7], valid=[1, 1, 1, 0, 1, 1], **timing) == "000000"
    assert run_monitor([5, 7, 7, 7, 7, 7], valid=[1, 1, 1, 1, 0, 0], **timing) == "000111"


def test_nan_adds_no_evidence_and_erases_none():
    assert run_monitor([5, 6, NAN, 9, 9.01]) == "00001"


def create_harness(sensor="level", regressors=("pump",), confirmation_cycles=1, **options):
    """The pump rises by 0.4 in each cycle, which takes the evidence above its threshold in the third."""
    model = create_model(sensor, regressors, confirmation_cycles=confirmation_cycles, latch_cycles=1)
    harness = DecisionHarness(guard=GUARD | {"response_model": model}, **options)
    harness.policy.command_override = lambda _: np.float32([[10, 40]])
    return harness


@pytest.mark.parametrize(("sensor", "expected"), [("level", "AAAt"), ("ambient", "AAAf")])
def test_an_unresponsive_sensor_trips_if_it_is_critical_and_otherwise_falls_back(sensor, expected):
    harness = create_harness(sensor)
    assert (harness.run_cycles(4), harness.cause) == (expected, f"{sensor} does not respond to the commands")
    assert harness.run_cycles(25) == expected[-1] * 25


def test_a_trip_cannot_be_reset_until_the_reading_moves():
    harness = create_harness()
    assert harness.run_cycles(8) + harness.step(10.25, operator_request=OperatorRequest.RESET) == "AAAtttttt"
    assert harness.step(10.26, operator_request=OperatorRequest.RESET) == "s"


def test_a_count_is_not_confirmed_after_disengaging():
    harness = create_harness(confirmation_cycles=2, wiring={"handshake": False})
    assert harness.run_cycles(3) + harness.step(operator_request=OperatorRequest.DISENGAGE) == "AAAs"
    assert (harness.step(), harness.alarm) == ("s", "")


@pytest.mark.parametrize(
    ("first", "expected"), [({"has_reply": False}, [0, 0, 0, 0, 0]), ({"level": NAN}, [0, 1, 0, 2, 3])]
)
def test_the_first_good_sample_is_no_increment(first, expected):
    harness = create_harness(engaged=False)
    harness.step(**first)
    harness.step(12, temperature=41, readback=[7, 43])
    assert harness.memory.process.sensors.response.features[0, 0].tolist() == expected


def test_the_plc_s_own_commands_add_no_evidence():
    harness = create_harness(engaged=False)
    assert [(harness.step(readback=[pump, 40]), harness.alarm) for pump in (1, 5, 9)] == [("s", "")] * 3
    harness = create_harness()
    assert (harness.step(is_granted=False, readback=[9, 40]), harness.alarm) == (
        "s",
        "the PLC took control back",
    )


@pytest.mark.parametrize(
    ("sensor", "regressors", "fault", "expected"),
    [
        ("level", ["pump"], {"skipped_slots": 1}, "A"),
        ("level", ["pump"], {"level": NAN}, "h"),
        ("level", ["pump", "temperature"], {"ambient": NAN}, "t"),
        ("level", ["pump"], {"ambient": NAN, "skipped_slots": 1}, "h"),
        ("level", ["pump", "ambient"], {"ambient": NAN}, "h"),
        ("ambient", ["pump"], {"temperature": NAN}, "f"),
        ("ambient", ["pump", "temperature"], {"temperature": NAN}, "h"),
    ],
)
def test_a_skipped_cycle_or_a_bad_regressor_is_no_evidence(sensor, regressors, fault, expected):
    harness = create_harness(sensor, regressors)
    assert harness.run_cycles(3) + harness.step(**fault) == "AAA" + expected


@pytest.mark.parametrize("old_noisy", [[], ["level"]])
@pytest.mark.parametrize("new_noisy", [[], ["level"]])
def test_a_swap_keeps_the_noise_history_and_discards_the_evidence(old_noisy, new_noisy):
    old, new = (
        DecisionHarness(guard=GUARD | {"response_model": create_model(), "noisy_sensors": names})
        for names in (old_noisy, new_noisy)
    )
    old.run_cycles(2, level=11)
    before = old.memory.process
    adopted = new.supervisor.convert_process_memory(before)
    initial = new.supervisor.create_memory(1).process.sensors
    assert before.sensors.response.evidence.any()
    noise = before.sensors.noise if old_noisy and new_noisy else initial.noise
    np.testing.assert_equal(
        adopted, before._replace(sensors=before.sensors._replace(noise=noise, response=initial.response))
    )
