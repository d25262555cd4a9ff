import numpy as np
import pytest

from bumpless.sims.closed_loop.setpoint_jumps import JumpDetector
from support.plant_fixtures import LAG, create_plant_batch, load_scenario_text

TIMES = np.arange(800)
SERIES = {
    "sine": 8 + 4 * np.sin(TIMES / 8),
    "staircase": 8 + 4 * np.sin(TIMES // 3 / 8),
    "steps": 5 + 5 * (TIMES // 20 % 2),
}


def measure_change_rates(scenario):
    """The fractions of steps in which a setpoint changes by more than its tolerance, and jumps."""
    plant_batch = create_plant_batch(scenario, 16)
    inputs = plant_batch.sample_inputs(200)
    setpoints = np.concatenate([plant_batch.setpoint[None], inputs.setpoint])
    changed = np.concatenate([plant_batch.state.changed[None], inputs.changed])
    return inputs.changed.mean(), JumpDetector(scenario).detect_jumps(setpoints, changed).mean()


@pytest.mark.parametrize("name", SERIES)
def test_only_the_isolated_changes_of_a_series_are_jumps(tmp_path, name):
    np.savetxt(tmp_path / "s.csv", np.c_[TIMES, SERIES[name]], "%.4f", ",", header="time,target", comments="")
    goal = {"setpoint": None, "changes_every": None, "column": "target"}
    changed, jumped = measure_change_rates(
        load_scenario_text(tmp_path, LAG, {"series": "s.csv", "goals.y": goal})
    )
    if name == "steps":
        assert jumped == pytest.approx(1 / 20, rel=0.1)
    else:
        assert jumped < 0.03 < 0.25 < changed


def test_every_change_of_a_drawn_setpoint_is_a_jump(tmp_path):
    changed, jumped = measure_change_rates(
        load_scenario_text(tmp_path, LAG, {"goals.y.changes_every": "3 s"})
    )
    assert jumped == changed > 0.25
