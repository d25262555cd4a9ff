"""Bad cells and sentinel values in a series."""

import numpy as np
import pytest

from bumpless.plant.errors import InputError
from support.plant_fixtures import LAG, load_scenario_text

SCENARIO_CHANGES = {
    "series": "record.csv",
    "plant.rates.x": "(gain * u + load - x) / tau",
    "disturbances.load.column": "Load",
}


def load_series(directory, cells, changes=None):
    """`cells` replaces the load in some rows, by index."""
    rows = (f"{index},{cells.get(index, 50 + index % 17)}" for index in range(1001))
    (directory / "record.csv").write_text("\n".join(["time,Load", *rows]))
    return load_scenario_text(directory, LAG, SCENARIO_CHANGES | (changes or {}))


@pytest.mark.parametrize("value", [-9999, -999.25, 32767, 1e9, 3.4e38])
def test_a_sentinel_is_rejected_with_its_line_unless_the_range_contains_it(tmp_path, value):
    with pytest.raises(InputError, match=r"record.csv:302: .* in 'Load' is far from the other values"):
        load_series(tmp_path, {300: value, 500: value})
    scenario = load_series(tmp_path, {300: value}, {"disturbances.load.range": [-1e4, 1e39]})
    assert scenario.series_data.disturbances["load"].values[300] == pytest.approx(value)


def test_a_peak_is_accepted_unless_it_exceeds_the_sensor_range(tmp_path):
    assert load_series(tmp_path, {300: 700}).disturbances["load"].range == (50, 700)
    with pytest.raises(InputError, match=r"record.csv:302: 700 in 'Load' is outside what sensors.seen reads"):
        load_series(tmp_path, {300: 700}, {"sensors.seen": {"reads": "load / 10", "range": [0, 10]}})


@pytest.mark.parametrize(
    ("valid_row_count", "message"), [(5, "'Load' is bad in 750 of its 1,001"), (15, "'Load' has 50 gaps")]
)
def test_a_column_with_many_bad_rows_is_rejected_by_name(tmp_path, valid_row_count, message):
    with pytest.raises(InputError, match=message):
        load_series(tmp_path, {index: "Bad" for index in range(1001) if index % 20 >= valid_row_count})


@pytest.mark.parametrize("cell", ["Bad", ""])
def test_no_episode_holds_a_value_through_an_outage_but_one_bad_row_is_held(tmp_path, cell):
    starts = load_series(
        tmp_path, dict.fromkeys([100, *range(300, 310)], cell)
    ).series_data.training.episode_starts_s
    # An episode lasts 40 s, and the outage is from the row at 299 s to that at 310 s.
    assert np.setdiff1d(np.arange(400), starts).tolist() == [100, *range(260, 310)]
