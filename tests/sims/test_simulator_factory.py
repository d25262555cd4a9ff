from dataclasses import replace

import numpy as np
import pytest

from bumpless.plant.errors import InputError
from bumpless.plant.scenario.simulator_registry import SIMULATORS, BackendEntry
from bumpless.sims.closed_loop.plant_batch import PlantBatch
from bumpless.sims.equation_backend import EquationBackend
from bumpless.sims.simulator_backend import SimulatorBackend
from bumpless.sims.simulator_factory import compile_physics, get_backend
from bumpless.sims.stage_resolver import build_design_stage, resolve_stages
from support.plant_fixtures import LAG, load_scenario_text


class EulerSimulator:
    """The LAG plant, by one forward Euler step per period."""

    def __init__(self, plant_count, step_s):
        self.state, self._parameters = np.zeros((plant_count, 1)), np.ones((plant_count, 2))
        self.diverged, self._step_s = np.zeros(plant_count, dtype=bool), step_s

    def reset(self, ids, parameters, state, inputs):
        self._parameters[ids], self.state[ids] = parameters, state

    def step(self, inputs, trace=False, braking=None):
        gain, tau = np.hsplit(self._parameters, 2)
        self.state = self.state + self._step_s * (gain * inputs[:, 0] - self.state) / tau
        return self.read()[:, None]

    def read(self):
        return self.state.copy()


class EulerBackend(SimulatorBackend):
    supports_derivatives = False
    compile_physics = EquationBackend.compile_physics

    def create_simulator(self, physics, plant_count, timing, smooth=False):
        return EulerSimulator(plant_count, timing.step_s)

    def resolve_stage(self, scenario, physics, stage, is_rough):
        return replace(stage, step_s=scenario.period)


def test_a_registered_simulator_runs_the_last_stage_and_leaves_design_to_a_differentiable_one(
    tmp_path, monkeypatch
):
    monkeypatch.setitem(
        SIMULATORS, "euler", BackendEntry(f"{__name__}:EulerBackend", lambda plant: plant.rates)
    )
    scenario = load_scenario_text(tmp_path, LAG, {"parameters.gain.vary": None, "plant.states.x.start": 5})
    stages = resolve_stages(scenario)
    assert [stage.simulator for stage in stages] == ["equations", "euler"]
    assert build_design_stage(scenario, stages).simulator == "equations"
    plant_batch = PlantBatch(scenario, stages[-1], 1, 0)
    plant_batch.step(np.float32([[10]]))
    assert plant_batch.truth[0, 0] == pytest.approx(5 + (2 * 10 - 5) / 5)


def test_scenario_files_can_name_exactly_the_registered_simulators(tmp_path, monkeypatch):
    changes = {"stages": [{"name": "a", "simulator": "euler"}, {"name": "b", "simulator": "equations"}]}
    with pytest.raises(InputError, match="euler"):
        load_scenario_text(tmp_path, LAG, changes)
    monkeypatch.setitem(
        SIMULATORS, "euler", BackendEntry(f"{__name__}:EulerBackend", lambda plant: plant.rates)
    )
    stages = resolve_stages(load_scenario_text(tmp_path, LAG, changes))
    assert [stage.simulator for stage in stages] == ["euler", "equations"]


def test_an_unregistered_simulator_is_an_error_and_has_no_default(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="mujoco"):
        get_backend("mujocco")
    monkeypatch.setitem(SIMULATORS, "equations", BackendEntry("", lambda plant: False))
    with pytest.raises(InputError, match="no simulator supports this plant"):
        compile_physics(load_scenario_text(tmp_path, LAG))
