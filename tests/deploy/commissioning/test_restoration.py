"""However a wiring check or a plant test ends, a held output is not left at a test value."""

import signal

import numpy as np
import pytest

from bumpless.api import check_wiring, excite, replay
from bumpless.deploy.safety.equipment_protocol import NoReplyError
from bumpless.deploy.safety.supervisor import Supervisor
from support import deploy_fixtures as fixtures
from support.commissioning_fixtures import RegisterTransport, install_virtual_plant, save_policy

HELD = {"actuators.heater.shed": "hold"}
SLOW_PUMP = {"actuators.pump.max_rate": 0.5, "actuators.pump.safe": "hold"}
INITIAL_OUTPUTS = [5, 40]
PULSE_TIME = 3.6  # The pump is then at its upper test value.


def send_sigint():
    signal.raise_signal(signal.SIGINT)


def run_test(monkeypatch, tmp_path, command, event, tags=HELD, changes=SLOW_PUMP):
    """`event` is a fault of the twin or a function, at PULSE_TIME. Returns the plant, result and messages."""
    file, messages = fixtures.create_equipment_file(tags), []
    plant = install_virtual_plant(monkeypatch, file, fixtures.create_scenario(changes))
    plant.at[PULSE_TIME] = (
        (lambda: event(plant)) if callable(event) else lambda: plant.twin.inject_fault(event)
    )
    if command == "wiring":
        policy = save_policy(tmp_path / "policy.onnx", changes=changes)
        result = check_wiring(policy, file, go_ahead=lambda _: True, notify=messages.append)
    else:
        scenario = fixtures.create_scenario(changes)
        result = excite(scenario, file, engage=True, size=0.05, duration=15, hold=1.2, notify=messages.append)
    assert max(pump for pump, _ in plant.log.list_commands()) > 5.3
    assert not result["ok"]
    plant.twin.run_until(plant.twin.time_s + 2)
    return plant, result, messages


@pytest.mark.parametrize("command", ["wiring", "excite"])
@pytest.mark.parametrize(
    "event", [lambda _: send_sigint(), "force level 17"], ids=["signal", "operate limit"]
)
def test_outputs_ramp_back_before_the_release(monkeypatch, tmp_path, command, event):
    plant, result, messages = run_test(monkeypatch, tmp_path, command, event)
    assert plant.twin.plc.outputs == pytest.approx(INITIAL_OUTPUTS, abs=0.01)
    assert abs(np.diff(np.array(plant.log.list_commands())[:, 0])).max() <= 0.5 * fixtures.PERIOD + 1e-4
    assert plant.log.list_writes()[-1]["handshake.request"] == 0
    assert not any("could not be restored" in message for message in messages)
    assert replay(result["recording"])["ok"]


@pytest.mark.parametrize("command", ["wiring", "excite"])
@pytest.mark.parametrize(
    ("event", "heater"), [("permissive cascade", 40), ("permissive no_stop", 0), ("force level 19.5", 0)]
)
def test_lost_permissive_or_trip_restores_at_once(monkeypatch, tmp_path, command, event, heater):
    plant, _, _ = run_test(monkeypatch, tmp_path, command, event)
    assert plant.twin.plc.outputs == pytest.approx([5, heater], abs=0.01)  # A trip's `safe` value wins.
    assert plant.log.find_shed_time() < PULSE_TIME + 6 * fixtures.PERIOD


def test_error_in_the_loop_restores(monkeypatch, tmp_path):
    plant, _, _ = run_test(
        monkeypatch, tmp_path, "excite", lambda _: monkeypatch.delattr(Supervisor, "decide_cycle")
    )
    assert plant.twin.plc.outputs == pytest.approx([5, 0], abs=0.01)


def test_safe_hold_without_a_handshake_restores(monkeypatch, tmp_path):
    plant, _, _ = run_test(monkeypatch, tmp_path, "excite", lambda _: send_sigint(), {"handshake": "none"})
    assert plant.log.list_commands()[-1] == pytest.approx([5, 0], abs=0.01)


def test_second_signal_skips_the_ramp(monkeypatch, tmp_path):
    changes = SLOW_PUMP | {"actuators.pump.max_rate": 0.4}
    plant, _, _ = run_test(
        monkeypatch, tmp_path, "excite", lambda _: (send_sigint(), send_sigint()), HELD, changes
    )
    assert plant.twin.plc.outputs == pytest.approx(INITIAL_OUTPUTS, abs=0.01)
    assert plant.log.find_shed_time() < PULSE_TIME + 3 * fixtures.PERIOD


def test_release_to_a_local_controller_is_not_delayed(monkeypatch, tmp_path):
    plant, _, _ = run_test(
        monkeypatch, tmp_path, "excite", lambda _: send_sigint(), {"actuators.pump.shed": "local"}
    )
    assert len(plant.log.list_writes(PULSE_TIME - 0.01)) == 1


def test_dead_link_raises_an_alarm_with_the_initial_values(monkeypatch, tmp_path):
    def raise_no_reply(*_):
        raise NoReplyError("lost")

    def disconnect_link(_):
        monkeypatch.setattr(RegisterTransport, "read", raise_no_reply)
        monkeypatch.setattr(RegisterTransport, "write", raise_no_reply)

    _, _, messages = run_test(monkeypatch, tmp_path, "excite", disconnect_link)
    assert any("could not be restored" in message and "pump 5 V" in message for message in messages)


def test_switch_is_restored_only_after_its_minimum_on_time(monkeypatch):
    switch = {"range": None, "max_rate": None}
    scenario = fixtures.create_scenario(
        {
            "actuators.pump": switch | {"levels": [4, 5, 6], "safe": 4, "min_on": 2},
            "actuators.heater": switch | {"levels": [0, 40]},
        }
    )
    plant = install_virtual_plant(monkeypatch, fixtures.create_equipment_file(), scenario)

    def send_sigint_once_switched():
        if plant.twin.plc.outputs[0] == 6:
            plant.at.clear()
            send_sigint()

    plant.at = {count * fixtures.PERIOD: send_sigint_once_switched for count in range(100)}
    assert excite(scenario, fixtures.create_equipment_file(), engage=True, duration=60, hold=5)["cut_short"]
    times = [scan["time"] for scan in plant.log.list_events("scan") if scan["outputs"]["pump"] == 6]
    assert 2 - 2 * fixtures.SCAN < times[-1] - times[0] < 2 + 2 * fixtures.PERIOD
    assert plant.twin.plc.outputs[0] == 5
