import numpy as np
import pytest

from bumpless.api import fit
from bumpless.deploy.control.signal_spec import SignalSpec
from bumpless.deploy.recording.file_format import list_columns as recorded_columns
from bumpless.deploy.recording.recorder import Recorder
from bumpless.plant.errors import InputError
from bumpless.plant.log_loader import read_logs
from bumpless.plant.parsing.yaml_editor import edit_yaml
from bumpless.plant.scenario.loader import apply_stage_overrides, load_scenario
from support.fitting_fixtures import (
    AXIS,
    OVEN,
    compute_linear_response,
    generate_oven_columns,
    generate_steps,
    run_command,
    simulate_closed_loop,
    write_controlled_logs,
    write_file,
    write_log,
)
from support.paths import REPOSITORY_ROOT


@pytest.fixture
def oven(tmp_path):
    return write_file(tmp_path / "oven.yaml", OVEN)


def get_values(result):
    return {name: fitted["value"] for name, fitted in result["parameters"].items()}


def test_fit_recovers_the_true_values_and_preserves_yaml_comments(tmp_path, oven, capfd):
    log = write_log(tmp_path / "a $x^$.csv", generate_oven_columns())
    other = write_log(tmp_path / "b.csv", generate_oven_columns(ambient=26, seed=1))
    out = tmp_path / "new" / "fitted.yaml"
    code, result = run_command(capfd, "fit", oven, log, "--validate", other, "--out", out)
    assert code == 0
    assert get_values(result) == pytest.approx({"gain": 0.8, "lag": 60, "ambient": 20}, rel=2e-3)
    assert result["fit"]["rmse"]["temperature"] == pytest.approx(0.02, rel=0.15)
    assert result["validation"]["rmse"]["temperature"] < 0.04
    assert not result["warnings"]
    fitted = load_scenario(out)
    assert fitted.parameters["lag"].vary == pytest.approx((48, 72), rel=2e-3)
    assert fitted.sensors["temperature"].noise[0] == pytest.approx(0.02, rel=0.2)
    assert all(
        comment in out.read_text() for comment in ("# An oven.", "}  # K per %", "  # a guess", "# The room.")
    )
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    before = out.read_bytes()
    code, result = run_command(capfd, "fit", oven, other, "--out", out)
    assert (code, out.read_bytes()) == (2, before)
    assert "--overwrite" in result["error"]


def test_vary_ranges_cover_the_fitted_logs_and_validation_reports_band_coverage(tmp_path, oven):
    def write_run(name, gain):
        return write_log(tmp_path / name, generate_oven_columns(gain, seed=round(gain * 100)))

    similar, dissimilar = write_run("similar.csv", 0.97), write_run("dissimilar.csv", 1.6)
    result = fit(
        oven,
        [write_run("a.csv", 0.7), write_run("b.csv", 0.8), write_run("c.csv", 0.92)],
        validate=[similar, dissimilar],
    )
    assert result["parameters"]["gain"]["by_log"] == pytest.approx([0.7, 0.8, 0.92], rel=0.01)
    assert result["parameters"]["gain"]["vary"] == pytest.approx([0.59, 1.03], rel=0.02)
    assert [scores["band_holds"] for scores in result["validation"]["logs"].values()] == [True, False]
    assert [text for text in result["warnings"] if "do not hold" in text and "dissimilar.csv" in text]


def test_indistinguishable_parameters_are_reported(tmp_path, oven):
    log = write_log(tmp_path / "a.csv", generate_oven_columns())
    result = fit(oven, log, changes={"parameters.efficiency.fit": [0.2, 3]})
    assert result["indistinguishable"] == [["gain", "efficiency"]]
    assert get_values(result)["gain"] * get_values(result)["efficiency"] == pytest.approx(0.8, rel=2e-3)


@pytest.mark.parametrize("signal", ["actuators.heater", "sensors.temperature"])
def test_fractional_instrument_delay_and_lag_are_fitted(tmp_path, oven, signal):
    columns = generate_oven_columns(noise=0)
    columns["temperature"] = 20 + compute_linear_response(
        [0.8], np.polymul([60, 1], [8, 1]), columns["heater"], 2.0, 7.4
    )
    changes = {f"{signal}.fit": {"delay": ["0 s", "20 s"], "lag": [0, 15]}}
    estimates = get_values(fit(oven, write_log(tmp_path / "a.csv", columns), changes=changes))
    assert (estimates[f"{signal}.delay"], estimates[f"{signal}.lag"], estimates["lag"]) == pytest.approx(
        (7.4, 8, 60), rel=0.02
    )


def test_an_actuators_stiction_is_fitted(tmp_path, oven):
    heater, position = generate_steps(400, 20, low=40, high=60), [40.0]
    for demand in heater:
        position.append(demand if abs(demand - position[-1]) > 6 else position[-1])
    heat = 20 + 0.8 * 40 + compute_linear_response([0.8], [60, 1], np.array(position[1:]) - 40, 2.0)
    log = write_log(tmp_path / "a.csv", {"time": np.arange(400) * 2, "heater": heater, "temperature": heat})
    changes = {"actuators.heater.fit.stiction": [0, 15], "plant.states.heat.start": [20, 80]}
    result = fit(oven, log, changes=changes)
    assert get_values(result)["actuators.heater.stiction"] == pytest.approx(6, abs=0.7)
    assert [get_values(result)[name] for name in ("gain", "lag")] == pytest.approx([0.8, 60], rel=0.01)


@pytest.mark.parametrize(
    ("stiction", "stiction_mark"), [(0.35, {}), (2, {"plant.loops.valve.fit.stiction": [0, 5]})]
)
def test_stiction_in_a_plc_loop_does_not_bias_the_fit(tmp_path, stiction, stiction_mark):
    true_changes = {
        "parameters": {"valve_size": 8.7, "rise_per_steam": 0.105},
        "sensors.temperature.lag": 1.2,
    }
    plant = load_scenario("heat_exchanger", true_changes | {"plant.loops.valve.stiction": stiction})
    integral = np.full((3, 1), 360.0)

    def compute_commands(plant_batch):
        error = plant_batch.setpoint - plant_batch.measured[:, :1]
        integral[:] += 0.5 * error
        return np.clip(integral + 5 * error, 0, 750), None

    changes = {
        "parameters.valve_size.fit": [3, 27],
        "parameters.rise_per_steam.fit": [0.03, 0.3],
        **stiction_mark,
    }
    out = tmp_path / "fitted.yaml"
    result = fit(
        "heat_exchanger", write_controlled_logs(tmp_path, plant, compute_commands), out, changes=changes
    )
    size = result["parameters"]["valve_size"]
    assert abs(size["value"] - 8.7) < 2 * size["standard_error"] < 2.5
    assert get_values(result)["rise_per_steam"] == pytest.approx(0.105, rel=0.03)
    assert get_values(result)["plant.loops.valve.stiction"] == pytest.approx(stiction, rel=0.2)
    low, high = load_scenario(out).plant.loops["valve"].stiction
    assert low < stiction < high
    assert stiction_mark or (low, high) == (0.1, 0.4)


def test_a_time_varying_unlogged_disturbance_does_not_bias_the_fit(tmp_path, oven):
    columns = generate_oven_columns(rows=600)
    columns["temperature"] += compute_linear_response([1], [60, 1], generate_steps(600, 130, 3, 0, 10), 2.0)
    draught = {
        "disturbances.draught": {"range": [0, 10], "changes_every": "250 s"},
        "plant.rates.heat": "(ambient + draught + gain * heater - heat) / lag",
    }
    result = fit(oven, write_log(tmp_path / "a.csv", columns), changes=draught)
    assert [get_values(result)[name] for name in ("gain", "lag")] == pytest.approx([0.8, 60], rel=0.05)
    assert result["fit"]["rmse"]["temperature"] < 0.1


def test_a_disturbance_is_derived_from_a_scaled_sensor(tmp_path, oven):
    columns, draught = generate_oven_columns(), generate_steps(300, 7, 3, 0, 10)
    columns["temperature"] += compute_linear_response([1], [60, 1], draught, 2.0)
    columns["outside"] = 1.8 * draught + 32
    changes = {
        "disturbances.draught": {"range": [0, 10], "changes_every": "250 s"},
        "sensors.outside": {"reads": "draught * 9 / 5 + 32", "range": [0, 100]},
        "plant.rates.heat": "(ambient + draught + gain * heater - heat) / lag",
    }
    result = fit(oven, write_log(tmp_path / "a.csv", columns), changes=changes)
    assert [get_values(result)[name] for name in ("gain", "lag", "ambient")] == pytest.approx(
        [0.8, 60, 20], rel=3e-3
    )
    assert result["fit"]["rmse"] == {"temperature": pytest.approx(0.02, rel=0.15)}


def test_a_disturbance_is_derived_from_a_sensor_that_also_depends_on_a_measured_state(tmp_path, oven):
    columns, draught = generate_oven_columns(), generate_steps(300, 7, 3, 0, 10)
    columns["temperature"] += compute_linear_response([1], [60, 1], draught, 2.0)
    columns["flow"] = draught * columns["temperature"] / 50
    changes = {
        "disturbances.draught": {"range": [0, 10], "changes_every": "250 s"},
        "plant.define": {"carried": "draught * heat / 50"},
        "sensors.flow": {"reads": "carried", "range": [0, 100]},
        "plant.rates.heat": "(ambient + draught + gain * heater - heat) / lag",
    }
    result = fit(oven, write_log(tmp_path / "a.csv", columns), changes=changes)
    assert [get_values(result)[name] for name in ("gain", "lag")] == pytest.approx([0.8, 60], rel=3e-3)
    assert result["fit"]["rmse"] == {"temperature": pytest.approx(0.02, rel=0.15)}


def test_a_plant_far_faster_than_its_first_guess_gets_a_finer_step(tmp_path, oven):
    log = write_log(tmp_path / "a.csv", generate_oven_columns(lag=0.05, noise=0))
    changes = {"parameters.lag.fit": [0.01, 500]}
    assert fit(oven, log, changes=changes)["fit"]["rmse"]["temperature"] < 0.01


def test_a_value_that_the_last_stage_overrides_is_written_there(tmp_path):
    stages = """
stages:
  - name: rough
  - name: fine  # as built
    overrides:
      parameters.lag: {value: 9}
"""
    out = tmp_path / "fitted.yaml"
    fit(
        write_file(tmp_path / "s.yaml", OVEN + stages),
        write_log(tmp_path / "a.csv", generate_oven_columns()),
        out,
    )
    fitted = load_scenario(out)
    assert apply_stage_overrides(fitted, fitted.stages[-1]).parameters["lag"].value == pytest.approx(
        60, rel=2e-3
    )
    assert "# as built" in out.read_text()


def test_gaps_irregular_sampling_and_missing_values_do_not_bias_the_fit(tmp_path, oven):
    columns = generate_oven_columns(rows=400)
    columns["temperature"][5::17] = np.nan
    columns["heater"][310:345] = np.nan
    rows = np.arange(400)
    # The heater moves twice within the gap, and once within its outage.
    is_logged = ((rows < 110) | (rows > 170)) & ((rows % 40 == 0) | (rows % 3 > 0))
    result = fit(
        oven, write_log(tmp_path / "a.csv", {name: column[is_logged] for name, column in columns.items()})
    )
    assert get_values(result) == pytest.approx({"gain": 0.8, "lag": 60, "ambient": 20}, rel=5e-3)
    assert any("3 segments" in note for note in result["notes"])


def test_a_structurally_wrong_model_produces_a_warning(tmp_path, oven):
    columns = generate_oven_columns(gain=-0.15, ambient=30)
    warnings = fit(oven, write_log(tmp_path / "a.csv", columns))["warnings"]
    assert any("the model misses temperature" in warning for warning in warnings)


def test_fit_rejects_duplicate_logs_missing_marks_and_unknown_columns(tmp_path, oven):
    log = write_log(tmp_path / "a.csv", generate_oven_columns())
    with pytest.raises(InputError, match="given twice"):
        fit(oven, log, validate=log)
    with pytest.raises(InputError, match="nothing is marked"):
        fit(oven, log, changes={"parameters": {"gain": 1, "lag": 30, "ambient": 20}})
    with pytest.raises(InputError, match="did you mean 'heater'"):
        fit(oven, log, changes={"log.heatre": "Q"})


def test_an_unstable_plant_is_fitted_from_a_closed_loop_log(tmp_path):
    scenario = """
period: 20 ms
parameters: {topple: {value: 4, fit: [1, 50]}, push: {value: 1, fit: [0.1, 10]}}
plant:
  states: {angle: 0, speed: 0}
  rates: {angle: speed, speed: topple * sin(angle) + push * effort}
actuators: {effort: {range: [-50, 50], safe: 0}}
sensors: {position: {reads: angle, range: [-1, 1]}}
"""
    columns = simulate_closed_loop(
        lambda x, v, u: 15 * np.sin(x) + 3 * u, lambda e, v: 20 * e - 3 * v, 0.02, 600
    )
    result = fit(write_file(tmp_path / "s.yaml", scenario), write_log(tmp_path / "a.csv", columns))
    assert get_values(result) == pytest.approx({"topple": 15, "push": 3}, rel=0.01)
    assert result["horizon"] < 12


def test_a_positioning_axis_is_fitted_as_a_mechanism(tmp_path):
    write_file(tmp_path / "axis.xml", AXIS)
    scenario = """
period: 20 ms
plant: {model: axis.xml}
parameters: {table.mass: {fit: [1, 50]}, x.damping: {value: 5, fit: [0, 200]}}
actuators: {effort: {drives: x.effort, unit: N, range: [-500, 500], safe: 0}}
sensors: {position: {reads: x.position, unit: mm, range: [-1000, 1000]}}
"""
    columns = simulate_closed_loop(
        lambda x, v, u: (u - 30 * v) / 12, lambda e, v: 600 * e - 80 * v, 0.02, 200
    )
    columns["position (m)"] = columns.pop("position")
    out = tmp_path / "elsewhere" / "fitted.yaml"
    result = fit(write_file(tmp_path / "s.yaml", scenario), write_log(tmp_path / "a.csv", columns), out)
    assert get_values(result) == pytest.approx({"table.mass": 12, "x.damping": 30}, rel=0.02)
    assert load_scenario(out).model_path.is_file()


def test_a_step_test_alone_gives_a_model_with_dead_time(tmp_path):
    scenario = """
period: 2 s
actuators: {heater: {range: [0, 100], safe: 0}}  # no plant
sensors: {temperature: {range: [0, 200]}}
"""
    columns = generate_oven_columns(delay=13, rows=200)
    out = tmp_path / "fitted.yaml"
    result = fit(write_file(tmp_path / "s.yaml", scenario), write_log(tmp_path / "a.csv", columns), out)
    expected = {"offset": 20, "gain": 0.8, "lag": 60, "delay": 13}
    assert get_values(result) == pytest.approx({f"temperature_{k}": v for k, v in expected.items()}, rel=0.02)
    assert "exp(-temperature_delay * s)" in load_scenario(out).plant.transfer["temperature"].text
    assert "# no plant" in out.read_text()


def test_a_recording_that_starts_mid_run_is_fitted(tmp_path, oven):
    logged = {name: values[50:] for name, values in generate_oven_columns().items()}
    names = {"setpoints": [], "actuators": ["heater"], "permissives": []}
    header = recorded_columns(names, ["temperature"])
    units = {"sensors": {"temperature": {"unit": "K"}}, "actuators": {"heater": {"unit": "%"}}}
    recorder = Recorder(
        tmp_path / "recordings", {"columns": header, "names": names, "interface": units}, True
    )
    before = np.append(logged["heater"][0], logged["heater"][:-1])
    for time, applied, reading in zip(logged["time"], before, logged["temperature"], strict=True):
        row = {"elapsed_s": time, "readback.heater": applied, "measured.temperature": reading + 273.15}
        recorder([row.get(name, 0) for name in header])
    recorder.close()
    result = fit(oven, tmp_path / "recordings", changes={"actuators.heater.fit.delay": [0, 6]})
    assert get_values(result).pop("actuators.heater.delay") < 0.1
    assert [get_values(result)[name] for name in ("gain", "lag")] == pytest.approx([0.8, 60], rel=3e-3)


def test_braked_cycles_are_excluded_from_a_recording(tmp_path):
    arm = load_scenario("robot_arm")
    names = {"setpoints": [], "actuators": list(arm.actuators), "permissives": []}
    header = recorded_columns(names, list(arm.sensors))
    metadata = {
        "columns": header,
        "names": names,
        "interface": SignalSpec.from_scenario(arm).model_dump(mode="json"),
    }
    recorder = Recorder(tmp_path, metadata, True)
    for cycle in range(90):
        # 30 cycles each: policy control, PLC control, then no control.
        row = {"elapsed_s": cycle / 50, "wrote": cycle < 30, "granted": cycle < 30}
        recorder([(row | {"readback.base_torque": cycle % 2 * (30 <= cycle < 60)}).get(n, 0) for n in header])
    recorder.close()
    assert len(read_logs(arm, [tmp_path])[0].time) == 60


def test_an_integrating_process_gets_an_integrating_model(tmp_path):
    scenario = (
        "{period: 2 s, actuators: {valve: {range: [0, 100], safe: 0}}, sensors: {level: {range: [0, 90]}}}"
    )
    valve = generate_steps(200, 25, low=20, high=60)
    level = 30 + compute_linear_response([0.002], [10, 1, 0], valve - 20, 2.0, 6) - 0.03 * np.arange(200) * 2
    log = write_log(tmp_path / "a.csv", {"time": np.arange(200) * 2, "valve": valve, "level": level})
    result = fit(write_file(tmp_path / "s.yaml", scenario), log)
    assert "level is modelled as integrating with dead time" in result["notes"]
    estimates = [get_values(result)[f"level_{name}"] for name in ("gain", "drift", "lag", "delay")]
    assert estimates == pytest.approx([0.002, -0.03, 10, 6], rel=0.05)


def test_yaml_rewrite_is_rejected_if_an_anchor_would_propagate_the_edit():
    text = "a: &same {value: 1}\nb: *same\n"
    assert edit_yaml(text, {"a": {"value": 2}, "b": {"value": 1}}) is None


def test_the_tclab_heater_fit_matches_the_published_fit(shared_data):
    result = fit(
        REPOSITORY_ROOT / "tests/released/files/heater_fit.yaml",
        shared_data / "tclab_one_heater" / "tclab_step_test.csv",
    )
    assert get_values(result)["loss"] == pytest.approx(0.041, rel=0.05)
    assert result["fit"]["rmse"]["temperature"] <= 0.16
