"""Plant tests with no policy, verified from the twin's log."""

import json

import numpy as np
import pytest

from bumpless.api import deploy, excite, fit, plc, replay
from bumpless.cli.main import main
from bumpless.deploy.commissioning.excitation import generate_maximal_sequence, plan_excitation
from bumpless.deploy.control.signal_spec import SignalSpec
from bumpless.plant.errors import InputError
from support import deploy_fixtures as fixtures
from support.commissioning_fixtures import install_virtual_plant

SHED_TO_LOCAL = {"actuators.pump.shed": "local"}


@pytest.fixture
def signals_only(tmp_path):
    """A scenario with signals and limits, but no plant or goals."""
    sensors = {n: {"unit": s["unit"], "range": s["range"]} for n, s in fixtures.SCENARIO["sensors"].items()}
    keys = {key: fixtures.SCENARIO[key] for key in ("period", "actuators", "limits")}
    fixtures.write_yaml(tmp_path / "signals.yaml", keys | {"sensors": sensors})
    return tmp_path / "signals.yaml"


@pytest.mark.parametrize("kind", ["steps", "prbs"])
def test_excitation_respects_limits_and_ends_at_initial_outputs(monkeypatch, signals_only, kind):
    plant = install_virtual_plant(monkeypatch, fixtures.create_equipment_file())
    result = excite(signals_only, fixtures.create_equipment_file(), kind, engage=True, duration=36, hold=1.2)
    assert (result["ok"], result["cut_short"]) == (True, None)
    commands = np.array(plant.log.list_commands())
    assert commands.max(axis=0) == pytest.approx([6, 50], abs=0.01)
    assert commands.min(axis=0) == pytest.approx([4, 30], abs=0.01)
    assert np.all(abs(np.diff(commands, axis=0)) <= np.array([2, 25]) * fixtures.PERIOD + 1e-4)
    assert commands[-1] == pytest.approx([5, 40], abs=0.01)
    assert plant.log.list_writes()[-1]["handshake.request"] == 0
    assert replay(result["recording"])["ok"]


def test_excitation_recording_is_sufficient_for_a_fit(monkeypatch, signals_only, tmp_path, capfd):
    file = fixtures.write_equipment_file(tmp_path)
    install_virtual_plant(monkeypatch, file)
    command = [
        "deploy",
        str(signals_only),
        "--equipment",
        str(file.path),
        "--excite",
        "prbs",
        "--duration",
        "30",
    ]
    assert main([*command, "--engage", "--json"]) == 0
    recording = json.loads(capfd.readouterr().out)["recording"]
    parameters = fit(signals_only, recording, changes={"sensors.ambient": None})["parameters"]
    values = [
        parameters[name]["value"] for name in ("level_pump_gain", "temperature_heater_gain", "level_pump_lag")
    ]
    assert values == pytest.approx([2, 1, 1], rel=0.05)
    assert not {"level_heater_gain", "temperature_pump_gain"} & parameters.keys()


def test_nothing_is_written_without_engage(monkeypatch, signals_only):
    plant = install_virtual_plant(monkeypatch, fixtures.create_equipment_file())
    result = excite(signals_only, fixtures.create_equipment_file(), duration=5)
    assert (result["ok"], result["cycles"], plant.log.list_writes()) == (True, 25, [])
    assert "pump by up to 1 V either way" in result["plan"]
    assert plc(signals_only, fixtures.create_equipment_file({"setpoints": None}))["program"]


@pytest.mark.parametrize("changes", [SHED_TO_LOCAL, {}])
def test_at_a_limit_the_output_returns_to_its_initial_value(monkeypatch, signals_only, changes):
    file = fixtures.create_equipment_file(changes)
    plant = install_virtual_plant(monkeypatch, file)
    result = excite(signals_only, file, engage=True, size=0.4, duration=72)
    assert (result["ok"], result["tripped"]) == (False, False)
    assert "level" in result["cut_short"]
    assert result["cycles"] < 60
    plant.twin.run_until(plant.twin.time_s + 5)
    assert plant.twin.plc.outputs[0] == 5
    assert not excite(signals_only, file, engage=True, duration=6)["refused"]


def test_implausible_reading_refuses_before_any_write(monkeypatch, signals_only):
    plant = install_virtual_plant(monkeypatch, fixtures.create_equipment_file())
    result = excite(
        signals_only,
        fixtures.create_equipment_file({"sensors.ambient.order": "ABCD"}),
        engage=True,
        duration=6,
    )
    assert "ambient" in result["refused"][0]
    assert plant.log.list_writes() == []


def test_simulated_driver_uses_the_scenario_argument(policy_path, tmp_path):
    fixtures.write_yaml(tmp_path / "simulated.yaml", {"driver": "simulated"})
    result = excite(policy_path.parent, tmp_path / "simulated.yaml", engage=True)
    assert (result["ok"], result["states"]["active"]) == (True, 192)
    with pytest.raises(InputError, match="not an ONNX file"):
        deploy(policy_path.with_name("scenario.yaml"), tmp_path / "simulated.yaml")


@pytest.mark.parametrize("order", range(3, 11))
def test_maximal_sequence_has_flat_autocorrelation(order):
    sequence = generate_maximal_sequence(order)
    assert {sequence @ np.roll(sequence, shift) for shift in range(1, 2**order - 1)} == {-1}


def test_velocity_and_effort_prbs_have_no_net_displacement():
    interface = SignalSpec.from_scenario(fixtures.create_scenario())
    kinds = zip(interface.actuators.items(), ("velocity", "effort"), strict=True)
    driven = {name: actuator.model_copy(update={"kind": kind}) for (name, actuator), kind in kinds}
    plan = plan_excitation(interface.model_copy(update={"actuators": driven}), "prbs", 0.1, 200, None)
    velocity, effort = np.sign(plan.levels).T
    for position, max_excursion in ((velocity.cumsum(), 2), (effort.cumsum().cumsum(), 1)):
        assert (abs(position).max(), position[-1]) == (max_excursion, 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({}, "--duration"), ({"duration": 1}, "from 2.4 s"), ({"duration": 9, "size": 0.6}, "at most 50%")],
)
def test_infeasible_plan_is_refused(signals_only, options, cause):
    with pytest.raises(InputError, match=cause):
        excite(signals_only, fixtures.create_equipment_file(), engage=True, **options)
