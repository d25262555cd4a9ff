"""A run refuses edits that its policy was not trained on."""

import shutil

import pytest
import yaml

from bumpless.plant.errors import InputError
from bumpless.plant.parsing.base_model import Document
from bumpless.plant.scenario.loader import load_scenario
from bumpless.policies.run_directory import RunDirectory
from support.paths import RELEASED


def copy_run(name, directory, run_format):
    run_directory = RunDirectory(directory / "run")
    if run_format == 1:
        shutil.copytree(RELEASED / name, run_directory.path)
    else:
        run_directory.write_inputs(load_scenario(RELEASED / name), {})
    return run_directory


def edit_scenario(run_directory, changes):
    path = run_directory.path / "scenario.yaml"
    text = yaml.safe_dump(Document.read(path).apply_changes(changes).data, sort_keys=False)
    path.write_text(f"# Saved by an editor.\n{text}", newline="\r\n")


@pytest.mark.parametrize("run_format", [1, 2])
@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("quadruple_tank", "sensors.level1.frozen", "60 s"),
        ("quadruple_tank", "limits.level1.trip", [1, 18]),
        ("quadruple_tank", "limits.level2", None),
        ("quadruple_tank", "actuators.pump1.max_rate", 0.01),
        ("quadruple_tank", "goals.level1.tolerance", 1),
        ("quadruple_tank", "training.authority", "10%"),
        ("quadruple_tank", "baseline", {"type": "pid"}),
        ("pump_station", "series.held_out", 0.3),
    ],
)
def test_an_edited_key_is_refused_by_name(tmp_path, run_format, name, key, value):
    run_directory = copy_run(name, tmp_path, run_format)
    edit_scenario(run_directory, {key: value})
    with pytest.raises(InputError, match=rf"scenario.yaml:\d+: {key.split('.')[0]}\S*: differs from what"):
        run_directory.load_scenario()


@pytest.mark.parametrize("run_format", [1, 2])
@pytest.mark.parametrize("name", ["quadruple_tank", "gantry_crane", "pump_station"])
def test_layout_and_the_keys_that_evaluate_applies_may_change(tmp_path, run_format, name):
    run_directory = copy_run(name, tmp_path, run_format)
    edit_scenario(run_directory, {"accept.episodes": 2000, "name": "renamed"})
    assert run_directory.load_scenario().accept.episodes == 2000


def test_a_released_run_that_states_the_split_it_trained_on_opens(tmp_path):
    run_directory = copy_run("pump_station", tmp_path, 1)
    edit_scenario(run_directory, {"series.held_out": 0.25})
    assert run_directory.load_scenario().series.held_out == 0.25


@pytest.mark.parametrize(
    ("name", "file_name", "old", "new"),
    [
        ("pump_station", "series.csv", b"0.161", b"0.162"),
        ("gantry_crane", "model/gantry_crane.urdf", b'<mass value="', b'<mass value="1'),
    ],
)
def test_an_edited_model_or_series_is_refused_but_not_its_line_endings(tmp_path, name, file_name, old, new):
    run_directory = copy_run(name, tmp_path, 2)
    path = run_directory.path / file_name
    path.write_bytes(path.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    assert run_directory.load_scenario().name == name
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(InputError, match=f"{path.name} differs from what"):
        run_directory.load_scenario()
