"""What `bumpless check` reports and refuses."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from bumpless.api import check
from bumpless.deploy.runtime.clock import MIN_PERIOD_S
from bumpless.plant.errors import InputError
from support.plant_fixtures import (
    LAG,
    build_mechanism_scenario,
    create_plant_batch,
    load_scenario_text,
    simulate_constant_command,
)

PUSHER = """<mujoco><option gravity="0 0 0"/><worldbody>
<body><joint name="ram" type="slide" axis="1 0 0" damping="200"/><geom size="0.05" mass="1"/></body>
<body pos="{position} 0 0"><joint name="box" type="slide" axis="1 0 0" damping="20"/>
<geom size="0.05" mass="1"/></body>
</worldbody></mujoco>"""


@pytest.mark.parametrize(
    "changes",
    [
        {"actuators.u.delay": "1000 s"},
        {"sensors.y.delay": "1000 s", "sensors.echo": {"reads": "u", "range": [3.5, 4.6]}},
        {"plant.rates.x": "(gain * delay(u, 1000) - x) / tau"},
    ],
    ids=["actuator", "sensor", "transport"],
)
def test_the_response_after_a_long_dead_time_is_the_true_one(tmp_path, changes):
    result = check(load_scenario_text(tmp_path, LAG, {"episode": "3000 s"} | changes))
    response = result["step_responses"]["u"]["change"]["y"]
    expected = -np.expm1(-np.maximum(np.arange(1, len(response) + 1) - 1000, 0) / 5)
    assert not [warning for warning in result["warnings"] if "move" in warning]
    assert len(response) > 1020
    np.testing.assert_allclose(response, expected, atol=0.02)


def test_a_slow_response_is_followed_until_it_settles(tmp_path):
    result = check(load_scenario_text(tmp_path, LAG, {"episode": "4000 s", "parameters.tau": 400}))
    assert result["step_responses"]["u"]["change"]["y"][-1] == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("position", [0.4, -0.4])
def test_a_pusher_that_starts_clear_of_its_box_moves_it(tmp_path, position):
    model, changes = PUSHER.format(position=position), {"sensors.y0.range": [-1, 1]}
    result = check(
        build_mechanism_scenario(
            tmp_path, model, ["ram.effort"], ["box.position"], step=0.002, changes=changes
        )
    )
    response = result["step_responses"]["u0"]
    assert result["warnings"] == []
    assert np.sign([response["size"], response["change"]["y0"][-1]]).tolist() == [np.sign(position)] * 2


def test_an_actuator_with_no_effect_is_still_named(tmp_path):
    changes = {"actuators.idle": {"range": [0, 1], "safe": 0}}
    assert check(load_scenario_text(tmp_path, LAG, changes))["warnings"][0].startswith(
        "a step of idle moves no sensor"
    )


@pytest.mark.parametrize("period", [MIN_PERIOD_S, MIN_PERIOD_S / 10])
def test_check_reports_whether_the_python_loop_supports_the_period(tmp_path, period):
    result = check(load_scenario_text(tmp_path, LAG, {"period": period, "episode": 40 * period}))
    assert result["runtime"]["python_loop"] == (period == MIN_PERIOD_S)
    assert any("ONNX" in warning for warning in result["warnings"]) == (period < MIN_PERIOD_S)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parameters.tau.valeu": 1}, "unknown key 'valeu'; did you mean 'value'"),
        ({"parameters.gain": [1, 2], "parameters.gain.valeu": 1}, "unknown key 'valeu'"),
        ({"parameters.taw": 1}, "did you mean 'tau'"),
        ({"parameters.taw.valeu": 1}, "no expression uses it"),
        ({"parameters.gain.vray": None}, "did you mean 'vary'"),
        ({"goals.x": None}, "cannot be removed"),
        ({"sensors.root": {"reads": "sqrt(x - 20)", "range": [0, 5]}}, "plant: has no finite value at x = "),
        ({"actuators.u.delay": "1e7 s"}, r"actuators\.u\.delay: .* limit of 50,000 steps"),
        ({"sensors.y.fit.delay": [0, "1e7 s"]}, r"sensors\.y\.fit\.delay: .* limit of 50,000 steps"),
        ({"sensors.y.delay": "40000 s"}, r"sensors\.y\.delay: .* limit of 50,000 steps of 100 ms"),
    ],
)
def test_a_change_with_no_effect_a_nan_or_an_unbounded_delay_is_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        check(load_scenario_text(tmp_path, LAG, changes))


def test_a_delay_that_is_too_large_for_the_number_of_plants_is_refused(tmp_path):
    scenario = load_scenario_text(tmp_path, LAG, {"actuators.u.delay": "4000 s"})
    with pytest.raises(
        InputError, match=r"40,000 steps of `delay` for each of 100,000 plants would take 32 GB"
    ):
        create_plant_batch(scenario, 100_000)


def test_a_transport_delay_takes_memory_for_its_own_length_only(tmp_path):
    changes = {"episode": "50000 s", "plant.rates.x": "(gain * delay(u, 1000) - x) / tau"}
    scenario = load_scenario_text(tmp_path, LAG, changes | {"stages": [{"name": "only", "step": 1}]})
    simulate_constant_command(create_plant_batch(scenario), 5, 1)
    tracemalloc.start()
    create_plant_batch(scenario, 1000)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2 * 1000 * 1000 * 8


def test_it_runs_in_an_ascii_locale_with_no_writable_cache(tmp_path):
    path = tmp_path / "scenario.yaml"
    path.write_text(LAG.replace("name: lag", "name: réacteur").replace("  y:", "  température:"), "utf-8")
    unwritable = str(path / "cache")  # Below a file, which stops root too.
    environment = {
        "LC_ALL": "C",
        "PYTHONUTF8": "0",
        "BUMPLESS_CACHE": unwritable,
        "XDG_CACHE_HOME": unwritable,
    }
    program = "import sys; from bumpless.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "check", path]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    assert r"r\xe9acteur is valid" in result.stdout
    assert "\\u" not in result.stdout


@pytest.mark.parametrize(
    ("arguments", "closed_stream", "expected_code"),
    [
        (["schema", "equipment"], "stdout", 0),
        (["check", "absent.yaml", "--json"], "stdout", 2),
        (["check", "absent.yaml"], "stderr", 2),
    ],
)
def test_a_closed_pipe_keeps_the_exit_code(arguments, closed_stream, expected_code):
    program = "import sys; from bumpless.cli.main import main; sys.exit(main())"
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, closed_stream: write_descriptor}
    result = subprocess.run([sys.executable, "-c", program, *arguments], **streams, check=False)
    os.close(write_descriptor)
    assert result.returncode == expected_code
    assert b"BrokenPipeError" not in (result.stderr or b"")
