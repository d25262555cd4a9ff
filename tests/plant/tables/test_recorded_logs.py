"""Recordings as logs: which column each signal gets, and which cycles are left out."""

import json

import numpy as np
import pandas as pd
import pytest

from bumpless.api import fit
from bumpless.deploy.safety.status_codes import Cause
from bumpless.plant.errors import InputError
from bumpless.plant.log_loader import read_logs
from bumpless.plant.scenario.loader import load_scenario
from bumpless.sims.fitting.windows import split_log_segments
from support.fitting_fixtures import OVEN, generate_oven_columns, write_file

FAULT_ROWS = slice(100, 160)


def build_cycles(sensor="temperature", actuator="heater"):
    columns = generate_oven_columns()
    readback = np.append(0, columns["heater"][:-1])
    cycles = {"elapsed_s": columns["time"], "alarm": "", "replied": 1, "counter": np.arange(300)}
    cycles |= {f"{group}.{actuator}": readback for group in ("readback", "applied", "feedback")}
    cycles |= {
        f"measured.{sensor}": columns["temperature"],
        f"written.{actuator}": np.nan,
        "permitted.stop": 1,
    }
    return pd.DataFrame(cycles)


def report_fault(cycles, rows, cause, file_format):
    subject = "temperature" if cause.name_group else ""
    if file_format == 1:
        cycles.loc[cycles.index[rows], "alarm"] = cause.template.format(subject)
    else:
        cycles["faults"] = ""
        cycles.loc[cycles.index[rows], "faults"] = f"overrun {cause.name.lower()}:{subject}".rstrip(":")


def save_recording(directory, cycles):
    interface = {
        section: {label.partition(".")[2]: {"unit": unit} for label in cycles if label.startswith(group)}
        for section, group, unit in (("sensors", "measured.", "degC"), ("actuators", "readback.", "%"))
    }
    wiring = {"handshake": True, "permissives": {"stop": True}}
    wiring |= {"feedback_tolerance": [2], "feedback_within": [10]}
    write_file(directory / "recording.json", json.dumps({"interface": interface, "wiring": wiring}))
    cycles.to_csv(directory / "cycles-000001.csv", index=False)
    return directory


def read_recording(directory, cycles, changes=None):
    scenario = load_scenario(write_file(directory / "oven.yaml", OVEN), changes)
    return scenario, read_logs(scenario, [save_recording(directory, cycles)])[0]


def list_missing_rows(log):
    return np.flatnonzero(np.isnan(log.signals["temperature"])).tolist()


def fit_gain_and_lag(directory, text, changes=None):
    result = fit(write_file(directory / "oven.yaml", text), directory, changes=changes)
    return [result["parameters"][name]["value"] for name in ("gain", "lag")]


def test_a_sensor_and_an_actuator_with_the_same_name_get_separate_columns(tmp_path):
    save_recording(tmp_path, build_cycles(sensor="heater"))
    values = fit_gain_and_lag(tmp_path, OVEN.replace("temperature:", "heater:"))
    assert values == pytest.approx([0.8, 60], rel=3e-3)


@pytest.mark.parametrize(
    ("name", "log"),
    [("draft", {"draft": "damper"}), ("draft", {"draft": "readback.damper"}), ("damper", {"heater": "Q1"})],
)
def test_a_recorded_actuator_can_be_a_disturbance(tmp_path, name, log):
    cycles = build_cycles().assign(
        **{f"{group}.damper": np.arange(300.0) for group in ("readback", "applied")}
    )
    changes = {f"disturbances.{name}": {"range": [0, 3], "unit": "%"}, "log": log}
    signals = read_recording(tmp_path, cycles.assign(**{"written.damper": np.nan}), changes)[1].signals
    assert signals[name][:3].tolist() == [1, 2, 3]


def test_log_renames_recorded_signals_and_an_unknown_name_is_refused(tmp_path):
    cycles = build_cycles("TT1", "Q1")
    log = read_recording(tmp_path, cycles, {"log": {"heater": "Q1", "temperature": "TT1 [degF]"}})[1]
    # The recording states its own units.
    assert log.signals["temperature"] == pytest.approx(generate_oven_columns()["temperature"])
    assert log.signals["heater"] == pytest.approx(generate_oven_columns()["heater"])
    with pytest.raises(InputError, match="did you mean 'TT1'"):
        read_recording(tmp_path, cycles, {"log": {"heater": "Q1", "temperature": "TT11"}})


@pytest.mark.parametrize("evidence", ["alarm", "faults", "counter"])
def test_stale_cycles_do_not_bias_the_fit(tmp_path, evidence):
    cycles = build_cycles()
    for label in [
        "measured.temperature",
        "readback.heater",
        "feedback.heater",
        *["counter"] * (evidence == "counter"),
    ]:
        cycles.loc[cycles.index[FAULT_ROWS], label] = cycles[label][99]
    if evidence != "counter":
        report_fault(cycles, FAULT_ROWS, Cause.COUNTER_STOPPED, 1 if evidence == "alarm" else 2)
    assert "left out 60 of 300 cycles" in read_recording(tmp_path, cycles)[1].notes[0]
    assert fit_gain_and_lag(tmp_path, OVEN) == pytest.approx([0.8, 60], rel=3e-3)


@pytest.mark.parametrize("file_format", [1, 2])
@pytest.mark.parametrize("cause", [Cause.NO_REPLY, Cause.BAD_SENSOR, Cause.SPIKE])
def test_readings_that_the_guard_rejected_are_left_out(tmp_path, cause, file_format):
    report_fault(cycles := build_cycles(), [50, 51], cause, file_format)
    assert list_missing_rows(read_recording(tmp_path, cycles)[1]) == [50, 51]


def test_a_limit_alarm_masks_no_readings(tmp_path):
    report_fault(cycles := build_cycles(), FAULT_ROWS, Cause.OUTSIDE_TRIP, 2)
    assert list_missing_rows(read_recording(tmp_path, cycles)[1]) == []


@pytest.mark.parametrize(("cause", "file_format"), [(Cause.FROZEN, 1), (Cause.UNRESPONSIVE, 2), (None, 1)])
def test_a_frozen_reading_is_left_out_from_when_it_froze(tmp_path, cause, file_format):
    cycles = build_cycles()
    cycles.loc[cycles.index[FAULT_ROWS], "measured.temperature"] = cycles["measured.temperature"][100]
    if cause:
        report_fault(cycles, slice(140, 150), cause, file_format)
    log = read_recording(tmp_path, cycles, None if cause else {"sensors.temperature.noise": 0.02})[1]
    assert list_missing_rows(log) == list(range(100, 160))


def test_a_constant_quantized_reading_is_not_masked(tmp_path):
    cycles = build_cycles()
    cycles["measured.temperature"] = np.minimum(cycles["measured.temperature"].round(), 60)
    assert list_missing_rows(read_recording(tmp_path, cycles, {"sensors.temperature.noise": 0.02})[1]) == []


def test_a_drifting_reading_is_left_out_from_an_episode_before_its_report(tmp_path):
    report_fault(cycles := build_cycles(), slice(250, 260), Cause.UNRESPONSIVE, 2)
    assert list_missing_rows(read_recording(tmp_path, cycles, {"episode": "200 s"})[1]) == list(
        range(150, 300)
    )


@pytest.mark.parametrize(
    ("label", "value"), [("permitted.stop", 0), ("feedback.heater", -5), ("readback.heater", np.nan)]
)
def test_cycles_in_which_the_plant_did_not_get_the_command_split_the_log(tmp_path, label, value):
    cycles = build_cycles()
    cycles.loc[cycles.index[FAULT_ROWS], label] = value
    scenario, log = read_recording(tmp_path, cycles)
    assert [(segment.time[0], segment.time[-1]) for segment in split_log_segments(scenario, [log])] == [
        (0, 196),
        (318, 598),
    ]
