"""Rows that a log itself marks as unusable, and logs whose columns could be mistaken for each other."""

from datetime import datetime, timedelta

import numpy as np
import pytest

from bumpless.api import fit
from bumpless.plant.errors import InputError
from bumpless.plant.log_loader import read_logs
from bumpless.plant.scenario.loader import load_scenario
from bumpless.sims.fitting.windows import split_log_segments
from support.fitting_fixtures import OVEN, generate_oven_columns, write_file

ROW_COUNT = 60
BAD_ROWS = range(20, 30)


def read_log(directory, lines, changes=None):
    scenario = load_scenario(write_file(directory / "oven.yaml", OVEN), changes)
    return scenario, read_logs(scenario, [write_file(directory / "log.csv", "\n".join(lines) + "\n")])[0]


def list_segments(directory, lines, changes=None):
    scenario, log = read_log(directory, lines, changes)
    return [(segment.time[0], segment.time[-1]) for segment in split_log_segments(scenario, [log])]


def build_lines(header, template, good="", bad=""):
    rows = (
        template.format(t=2 * index, u=index // 7, y=20 + index, q=bad if index in BAD_ROWS else good)
        for index in range(ROW_COUNT)
    )
    return [header, *rows]


def list_missing_rows(log, name):
    return np.flatnonzero(np.isnan(log.signals[name])).tolist()


@pytest.mark.parametrize(
    ("label", "good", "bad"),
    [
        ("Quality", "Good", "Bad"),
        ("Quality", "Good (192)", "Not good"),
        ("OPC Quality", "GoodNonSpecific", "Sensor_Calibrating"),
        ("Quality", "Good", ""),
        ("Quality", "", "Substituted"),
        ("Status", "OK", "Maintenance"),
        ("Status", "Heating", "Sensor fault"),
        ("StatusCode", 0, 0x808C0000),
        ("QualityCode", 192, 516),
        ("Validity", 1, 0),
        ("valid", "True", "False"),
        ("Questionable", "False", "True"),
        ("IsGood", "True", "False"),
        ("Q", "Good", "Bad"),
        ("Flag", "Good", "Uncertain"),
        ("Qualität", "Gut", "Schlecht"),
    ],
)
@pytest.mark.parametrize("has_row_per_tag", [False, True])
def test_only_rows_of_good_quality_are_read(tmp_path, label, good, bad, has_row_per_tag):
    header, template = f"time,heater,temperature,{label}", "{t},{u},{y},{q}"
    if has_row_per_tag:
        header, template = f"time,tag,value,{label}", "{t},heater,{u},{q}\n{t},temperature,{y},{q}"
    lines = build_lines(header, template, good, bad)
    if good == "Heating" and has_row_per_tag:
        with pytest.raises(InputError, match="'Status' holds 'Heating'"):
            read_log(tmp_path, lines)
        return
    assert list_missing_rows(read_log(tmp_path, lines)[1], "temperature") == list(BAD_ROWS)
    assert list_segments(tmp_path, lines) == [(0, 38), (60, 118)]


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("time,heater,temperature,Temperature_Quality", "{t},{u},{y},{q}"),
        ("time,heater,Quality,temperature,Quality", "{t},{u},Good,{y},{q}"),
        ("time,heater,temperature,door status,Status temperature", "{t},{u},{y},Bad,{q}"),
        ("time,heater,temperature,temperature.State", "{t},{u},{y},{q}"),
        ("time,heater,temperature,door,door.State,QF_temperature", "{t},{u},{y},1,Uncertain,{q}"),
    ],
)
def test_a_signals_own_quality_column_applies_to_it_alone(tmp_path, header, template):
    log = read_log(tmp_path, build_lines(header, template, "Good", "Bad"))[1]
    assert (list_missing_rows(log, "heater"), list_missing_rows(log, "temperature")) == ([], list(BAD_ROWS))


@pytest.mark.parametrize(
    ("label", "is_quality"), [("temperature_q", True), ("Q", False), ("heater2_q", False)]
)
def test_an_abbreviation_marks_quality_codes_only_after_the_signal_name(tmp_path, label, is_quality):
    log = read_log(tmp_path, build_lines(f"time,heater,temperature,{label}", "{t},{u},{y},{q}", 192, 0))[1]
    assert list_missing_rows(log, "temperature") == list(BAD_ROWS) * is_quality
    assert list_missing_rows(log, "heater") == []


def test_the_word_good_in_a_comment_or_tag_is_not_a_quality_column(tmp_path):
    commented = build_lines("time,heater,temperature,Comment", "{t},{u},{y},{q}", "", "good")
    tagged = build_lines("time,tag,value", "{t},heater,{u}\n{t},temperature,{y}\n{t},Good parts,7")
    for lines in (commented, tagged):
        assert list_segments(tmp_path, lines) == [(0, 118)]


@pytest.mark.parametrize(("good", "bad"), [("A", "B"), (1, 2), (24, 24)])
def test_an_unknown_quality_is_refused(tmp_path, good, bad):
    with pytest.raises(InputError, match=r"column 'Quality' holds .* unclear which rows are good"):
        read_log(tmp_path, build_lines("time,heater,temperature,Quality", "{t},{u},{y},{q}", good, bad))


@pytest.mark.parametrize("cell", ["Bad", "Comm Fail", "-9999"])
@pytest.mark.parametrize("has_row_per_tag", [False, True])
def test_an_input_logged_on_change_is_unknown_from_a_bad_row_to_its_next_value(
    tmp_path, cell, has_row_per_tag
):
    events = {0: 10, 10: 50, 20: cell, 26: 30}
    lines = ["time,heater,temperature", *(f"{2 * i},{events.get(i, '')},{20 + i}" for i in range(ROW_COUNT))]
    if has_row_per_tag:
        lines = build_lines("time,tag,value", "{t},temperature,{y}")
        lines += [f"{2 * index},heater,{value}" for index, value in events.items()]
    events_lines = [*lines, "120,heater,40" if has_row_per_tag else "120,40,80"]
    assert list_segments(tmp_path, events_lines) == [(0, 38), (52, 120)]


@pytest.mark.parametrize(
    ("missing_rows", "expected"),
    [(range(27, 33), [(0, 52), (66, 118)]), (range(29, 31), [(0, 118)]), (range(40, 46), [(0, 118)])],
    ids=["across_the_step", "brief", "input_constant"],
)
def test_missing_rows_split_the_log_if_an_input_changed_during_them(tmp_path, missing_rows, expected):
    indices = [index for index in range(ROW_COUNT) if index not in missing_rows]
    rows = [f"{2 * index},{10 if index < 30 else 50},{20 + index}" for index in indices]
    assert list_segments(tmp_path, ["time,heater,temperature", *rows]) == expected


def test_an_input_is_unknown_before_its_first_value_and_while_its_samples_stop(tmp_path):
    lines = ["time,tag,value", *(f"{2 * index + 1},temperature,{20 + index / 9}" for index in range(200))]
    lines += [f"{4 * index},heater,{index // 9}" for index in range(10, 100) if not 50 < index < 70]
    assert list_segments(tmp_path, lines) == [(39, 199), (279, 398)]


def test_a_sentinel_in_a_disturbance_is_left_out(tmp_path):
    lines = build_lines("time,heater,temperature,draft", "{t},{u},{y},{q}", 3, -9999)
    assert list_segments(tmp_path, lines, {"disturbances.draft.range": [0, 1]}) == [(0, 38), (60, 118)]


def format_local_times(step_s, shift_s, row_count=400):
    """The clock moves by `shift_s` halfway through."""
    start = datetime(2025, 10, 20)
    offsets_s = (index * step_s + shift_s * (index >= row_count // 2) for index in range(row_count))
    return [f"{start + timedelta(seconds=offset_s)}" for offset_s in offsets_s]


@pytest.mark.parametrize("step_s", [60, 900, 1800, 3600])
@pytest.mark.parametrize("layout", ["columns", "tags", "sorted"])
def test_a_backward_clock_change_is_rejected(tmp_path, step_s, layout):
    rows = [f"{time},{i // 9},{20 + i / 9}" for i, time in enumerate(format_local_times(step_s, -3600))]
    lines = ["time,heater,temperature", *(sorted(rows) if layout == "sorted" else rows)]
    if layout == "tags":
        cells = [row.split(",") for row in rows]
        lines = ["time,tag,value", *(f"{t},heater,{u}\n{t},temperature,{y}" for t, u, y in cells)]
    with pytest.raises(InputError, match="clock change"):
        read_log(tmp_path, lines)


def test_a_forward_clock_change_splits_the_log(tmp_path):
    rows = [f"{time},{i // 9},{20 + i / 9}" for i, time in enumerate(format_local_times(900, 3600))]
    segments = list_segments(tmp_path, ["time,heater,temperature", *rows])
    assert segments == [(0, 199 * 900), (204 * 900, 403 * 900)]


def test_a_step_written_as_two_rows_of_one_time_is_one_series(tmp_path):
    lines = [*build_lines("time,tag,value,recipe", "{t},temperature,{y},0"), "0,heater,0,0"]
    lines += [f"{6 * step},heater,{level},{level % 2}" for step in range(1, 20) for level in (step - 1, step)]
    assert read_log(tmp_path, lines)[1].signals["heater"][::3].tolist() == list(range(20))


def test_unsorted_tag_rows_are_sorted(tmp_path):
    header, *rows = build_lines(
        "time,tag,value,shift", "{t},heater,{u},{q}\n{t},temperature,{y},{q}", "a", "b"
    )
    shuffled = np.random.default_rng(0).permutation("\n".join(rows).split("\n"))
    assert read_log(tmp_path, [header, *shuffled])[1].signals["temperature"].tolist() == list(range(20, 80))


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("time,tag,value,zone", "{t},heater,{u},top\n{t},temperature,{y},top\n{t},temperature,{y}.5,base"),
        ("time,tag,value,zone", "{t},heater,{u},1\n{t},temperature,{y},1\n{t},temperature,1{y},2"),
        ("time,tag,value,zone", "{t},heater,{u},top\n{t},temperature,{y},top\n{t}.7,temperature,1{y},base"),
        ("time,zone,heater,temperature", "{t},top,{u},{y}\n{t}.7,base,{u},1{y}"),
    ],
)
def test_two_series_under_one_name_are_refused_by_the_column_that_separates_them(tmp_path, header, template):
    with pytest.raises(InputError, match="'temperature' has 2 series, which column 'zone'"):
        read_log(tmp_path, build_lines(header, template))


@pytest.mark.parametrize(
    ("separator", "cells", "expected"),
    [
        (";", ["1,250"], 1.25),
        ("\t", ["1,250", "2,5"], 1.25),
        (",", ['"1,250"', '"2,5"'], 1.25),
        (",", ['"1,250"', "2.5"], 1250),
        ("\t", ["1,250"], "is the comma in '1,250' a decimal mark"),
        (",", ['"1,250"'], "is the comma in '1,250' a decimal mark"),
        (";", ["1.250", "990"], "does the point in '1.250' group thousands"),
    ],
)
def test_the_decimal_mark_is_detected_beyond_the_sampled_rows(tmp_path, separator, cells, expected):
    rows = [separator.join([str(index), "1", cell]) for index, cell in enumerate(["1"] * 900 + cells)]
    lines, changes = (
        [separator.join(["time", "heater", "temperature"]), *rows],
        {"sensors.temperature.range": [0, 2e3]},
    )
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_log(tmp_path, lines, changes)
    else:
        assert read_log(tmp_path, lines, changes)[1].signals["temperature"][900] == expected


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("Date,heater,temperature,T", "2025-03-17 08:{minute:02}:{second:02},1,20,{rising}"),
        ("Zeitstempel,heater,temperature,T", "17.03.2025 08:{minute:02}:{second:02},1,20,{ramp}"),
        ("Date,heater,temperature,Seconds", "2025-03-17 08:{minute:02}:{second:02},1,20,{noisy}"),
        ("Date,t,heater,temperature", "2025-03-17,{time},1,20"),
        ("T,heater,temperature", "{time},1,20"),
        ("heater,temperature,T", "1,20,{noisy}"),
        ("heater,temperature,T (degC),t (s)", "1,20,{rising},{time}"),
    ],
)
def test_a_temperature_column_is_not_detected_as_time(tmp_path, header, template):
    rows = [
        template.format(time=t, minute=t // 60, second=t % 60, rising=t**0.5, ramp=t / 7, noisy=20 + t % 3)
        for t in range(0, 120, 2)
    ]
    assert read_log(tmp_path, [header, *rows])[1].time.tolist() == list(range(0, 120, 2))


def test_a_sensor_that_shares_an_actuators_name_has_its_own_column(tmp_path):
    changes = {"sensors.heater": {"reads": "heater", "range": [0, 100]}}
    lines = build_lines("time,heater,temperature,ZT", "{t},{u},{y},99")
    assert "no column for the sensor measured.heater" in read_log(tmp_path, lines, changes)[1].notes
    scenario, log = read_log(tmp_path, lines, changes | {"log": {"measured.heater": "ZT"}})
    segment = split_log_segments(scenario, [log])[0]
    assert (segment.inputs[-1].tolist(), segment.readings[-1].tolist()) == ([8], [79, 99])


def test_a_column_under_a_name_shared_with_a_disturbance_is_the_sensors(tmp_path):
    changes = {"disturbances.draft.range": [0, 9], "sensors.draft": {"reads": "2 * draft", "range": [0, 20]}}
    scenario, log = read_log(tmp_path, build_lines("time,heater,temperature,draft", "{t},{u},{y},6"), changes)
    assert split_log_segments(scenario, [log])[0].inputs[:, 1] == pytest.approx(3)


def test_a_fit_through_an_outage_finds_the_true_values(tmp_path):
    columns = generate_oven_columns()
    lines = ["time,heater,temperature,Quality"]
    for index, row in enumerate(zip(*columns.values(), strict=True)):
        is_stale = 70 <= index < 130
        values = [columns[name][69] for name in ("heater", "temperature")] if is_stale else row[1:]
        lines.append(f"{row[0]},{values[0]},{values[1]},{'Last known' if is_stale else 'Good'}")
    result = fit(write_file(tmp_path / "oven.yaml", OVEN), write_file(tmp_path / "log.csv", "\n".join(lines)))
    assert [result["parameters"][name]["value"] for name in ("gain", "lag")] == pytest.approx(
        [0.8, 60], rel=3e-3
    )
