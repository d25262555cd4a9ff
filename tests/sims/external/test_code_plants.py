"""FMUs, Python classes and Gymnasium environments as plants."""

import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import fmpy
import gymnasium
import numpy as np
import pytest
from scipy.integrate import solve_ivp

from bumpless.api import check, evaluate, fit, train
from bumpless.plant.code_permission import ALLOW_CODE_VARIABLE
from bumpless.plant.errors import InputError
from bumpless.plant.scenario.loader import load_scenario
from bumpless.sims.stage_resolver import build_design_stage, resolve_stages
from support.fitting_fixtures import generate_steps, run_command, simulate_commands, write_file, write_log
from support.plant_fixtures import create_plant_batch

VARIABLES = [
    (
        'name="tank.level" valueReference="0" causality="output" initial="exact"',
        'start="1" unit="m" min="0" max="4"',
    ),
    ('name="der(tank.level)" valueReference="1"', 'derivative="{first}"'),
    ('name="inflow" valueReference="2" causality="input"', 'start="0.5" unit="m/s" min="0" max="2"'),
    ('name="outlet" valueReference="3" causality="parameter" variability="fixed"', 'start="0.5"'),
    ('name="valve_lag" valueReference="4" causality="parameter" variability="fixed"', 'start="0"'),
]
TANK = """
period: 0.5 s
episode: 20 s
parameters: {outlet: {value: 0.6, vary: 10%}}
plant:
  code: tank.fmu
  names: {h: tank.level}
  states: {h: [1, 2]}
actuators: {inflow: {range: [0, 2], start: 0.7, safe: 0}}
sensors: {level: {reads: h, unit: m, range: [0, 4]}}
goals: {level: {setpoint: [1, 2], changes_every: 10 s, tolerance: 0.05}}
"""
ROUGH = {"plant.rates.h": "inflow - outlet * sqrt(max(h, 0))"}
PYTHON_TANK = """
from pathlib import Path
Path(__file__).with_name("ran").touch()

class Simulator:
    def reset(self, values):
        self.level, self.outlet = values["tank.level"], values["outlet"]

    def step(self, inputs, seconds):
        for _ in range(50):
            self.level += seconds / 50 * (inputs["inflow"] - self.outlet * max(self.level, 0) ** 0.5)

    def read(self):
        return {"tank.level": self.level}
"""


def build_fmu(directory, version=2, is_single_instance=False, edits=None, fixed_step=None):
    """`edits` maps text in the model description to its replacement."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler to build an FMU")
    library = directory / f"tank{fmpy.sharedLibraryExtension}"
    flags = (
        ["-DFMI3"] * (version == 3)
        + ["-DONCE"] * is_single_instance
        + [f"-DFIXED_STEP={fixed_step}"] * bool(fixed_step)
    )
    source = Path(__file__).with_name("tank_fmu.c")
    # A unit must export every function of the standard. Those that the tank lacks report an error.
    header = (Path(fmpy.__file__).parent / "c-code" / f"fmi{version}Functions.h").read_text()
    names = re.findall(r"#define (fmi\d\w+) +fmi\dFullName", header)
    stubs = write_file(
        directory / "rest.c", "".join(f"__attribute__((weak)) int {name}() {{ return 3; }}" for name in names)
    )
    subprocess.run(["cc", "-shared", "-fPIC", *flags, source, stubs, "-o", library, "-lm"], check=True)
    form = "<ScalarVariable {}><Real {}/></ScalarVariable>" if version == 2 else "<Float64 {} {}/>"
    variables = "".join(form.format(*variable) for variable in VARIABLES).format(first=3 - version)
    description = f"""<fmiModelDescription fmiVersion="{version}.0" modelName="tank"
        guid="1" instantiationToken="1">
        <CoSimulation modelIdentifier="tank"
            canBeInstantiatedOnlyOncePerProcess="{str(is_single_instance).lower()}"/>
        <DefaultExperiment stopTime="40"/>
        <ModelVariables>{variables}</ModelVariables><ModelStructure/></fmiModelDescription>"""
    for old, new in (edits or {}).items():
        description = description.replace(old, new)
    with zipfile.ZipFile(directory / "tank.fmu", "w") as archive:
        archive.writestr("modelDescription.xml", description)
        archive.write(
            library, f"binaries/{fmpy.platform if version == 2 else fmpy.platform_tuple}/{library.name}"
        )
    return write_file(directory / "scenario.yaml", TANK)


@pytest.fixture
def allow_code(monkeypatch):
    monkeypatch.setenv(ALLOW_CODE_VARIABLE, "1")


def integrate_levels(start, outlet, inflows):
    levels = [start]
    for inflow in inflows:
        drained = solve_ivp(lambda _, h, u=inflow: u - outlet * np.sqrt(h), (0, 0.5), levels[-1:], rtol=1e-9)
        levels.append(drained.y[0, -1])
    return levels


@pytest.mark.parametrize(("version", "once"), [(2, False), (3, False), (2, True)])
def test_each_fmu_instance_uses_its_sampled_parameters(tmp_path, allow_code, version, once):
    inflows = generate_steps(20, 5, low=0.3, high=1.5)
    plant_batch, levels = simulate_commands(
        load_scenario(build_fmu(tmp_path, version, once)), inflows, count=3
    )
    assert plant_batch.stage.simulator == "fmu"
    assert len(set(plant_batch.parameters[:, 0])) == 3
    for outlet, plant_levels in zip(plant_batch.parameters[:, 0], levels[..., 0].T, strict=True):
        np.testing.assert_allclose(
            plant_levels, integrate_levels(plant_levels[0], outlet, inflows), rtol=1e-5
        )


def test_an_fmu_that_fails_ends_only_that_episode(tmp_path, allow_code):
    plant_batch, _ = simulate_commands(load_scenario(build_fmu(tmp_path)), [], count=2)
    plant_batch.step(np.array([[1.0], [1e5]]))
    assert plant_batch.diverged.tolist() == [False, True]
    plant_batch.reset(plant_batch.diverged.copy())
    plant_batch.step(np.ones((2, 1)))
    assert not plant_batch.diverged.any()


def test_an_fmu_takes_inputs_in_its_own_units_and_a_reading_in_others_is_refused(tmp_path, allow_code):
    path = build_fmu(tmp_path)
    in_cm = {"actuators.inflow": {"unit": "cm/s", "range": [0, 200], "start": 70}}
    np.testing.assert_allclose(
        simulate_commands(load_scenario(path, in_cm), [120])[1],
        simulate_commands(load_scenario(path), [1.2])[1],
        rtol=1e-6,
    )
    with pytest.raises(InputError, match="the FMU gives h in m"):
        check(path, changes={"sensors.level.unit": "cm"})
    with pytest.raises(InputError, match="did you mean 'outlet'"):
        check(path, changes={"parameters.outlett": 1})


def test_hidden_state_is_refused_alone_and_is_the_fine_stage_over_equations(tmp_path, allow_code):
    path, hidden = build_fmu(tmp_path), {"parameters.valve_lag": 1}
    with pytest.raises(InputError, match="add rough `rates`"):
        check(path, changes=hidden)
    scenario = load_scenario(path, hidden | ROUGH | {"parameters.leak": {"vary": [0, 1]}})
    stages = resolve_stages(scenario)
    assert [stage.simulator for stage in (*stages, build_design_stage(scenario, stages))] == [
        "equations",
        "fmu",
        "equations",
    ]
    assert any("the FMU has no leak" in warning for warning in check(scenario)["warnings"])


def test_an_fmu_is_drafted_without_running_it_and_then_fitted(tmp_path, capfd):
    build_fmu(tmp_path)
    assert run_command(capfd, "new", tmp_path / "new", "--model", tmp_path / "tank.fmu")[0] == 0
    assert "--allow-code" in run_command(capfd, "check", tmp_path / "new")[1]["error"]
    code, result = run_command(capfd, "check", tmp_path / "new", "--allow-code")
    assert (code, result["warnings"]) == (0, [])
    inflows = generate_steps(40, 8, low=0.3, high=1.2)
    columns = {
        "time": np.arange(40) / 2,
        "inflow": inflows,
        "level": integrate_levels(1.4, 0.72, inflows[:-1]),
    }
    arguments = tmp_path / "scenario.yaml", write_log(tmp_path / "a.csv", columns), "--allow-code"
    result = run_command(capfd, "fit", *arguments, "--set", "parameters.outlet.fit=[0.1, 2]")[1]
    assert result["parameters"]["outlet"]["value"] == pytest.approx(0.72, rel=1e-3)


def test_python_runs_only_when_allowed_and_its_faults_name_the_line(tmp_path, capfd):
    path = write_file(tmp_path / "scenario.yaml", TANK.replace("tank.fmu", "tank.py"))
    write_file(tmp_path / "tank.py", PYTHON_TANK)
    for arguments in (["check", path], ["run", path, "--out", tmp_path / "run"]):
        code, result = run_command(capfd, *arguments)
        assert code == 2
        assert "--allow-code" in result["error"]
    assert not (tmp_path / "ran").exists()
    assert run_command(capfd, "check", path, "--allow-code")[0] == 0
    assert (tmp_path / "ran").exists()
    with pytest.raises(InputError, match="--allow-code"):
        fit(path, write_log(tmp_path / "a.csv", {"inflow": np.ones(9), "level": np.ones(9)}))
    write_file(tmp_path / "tank.py", PYTHON_TANK.replace('inputs["inflow"]', 'inputs["flow"]'))
    assert "tank.py:11: KeyError: 'flow'" in run_command(capfd, "check", path, "--allow-code")[1]["error"]


def test_a_run_stores_its_fmu_and_still_requires_allow_code(tmp_path, allow_code, monkeypatch):
    changes = ROUGH | {"training": {"effort": 0.01, "polish": False}}
    path = build_fmu(tmp_path)
    trained = train(path, tmp_path / "run", changes=changes)
    assert [stage["simulator"] for stage in trained["stages"]] == ["equations", "fmu"]
    assert train(path, tmp_path / "run", changes=changes, resume=True)["stages"] == trained["stages"]
    (tmp_path / "tank.fmu").unlink()
    assert check(tmp_path / "run")["stages"][-1]["simulator"] == "fmu"
    monkeypatch.delenv(ALLOW_CODE_VARIABLE)
    with pytest.raises(InputError, match="--allow-code"):
        evaluate(tmp_path / "run")


def test_an_environment_without_settable_state_starts_from_each_episodes_seed(tmp_path, allow_code):
    scenario = """
period: 50 ms
episode: 1 s
plant:
  code: "gymnasium:Pendulum-v1"
  states: {height: {start: [-1, 1]}}
  rates: {height: torque - height}
  names: {height: observation0}
actuators: {torque: {range: [-2, 2], safe: 0}}
sensors: {height: {reads: height, range: [-1, 1]}}
"""
    plant_batch = create_plant_batch(load_scenario(write_file(tmp_path / "s.yaml", scenario)), 8, seed=1)
    starts = plant_batch.truth.ravel().tolist()
    plant_batch.reseed(1)
    assert (len(set(starts)), plant_batch.truth.ravel().tolist()) == (8, starts)


def test_a_gymnasium_plant_matches_the_unwrapped_environment(tmp_path, allow_code):
    scenario = """
period: 100 ms
episode: 5 s
parameters: {m: 1.5}
plant: {code: "gymnasium:Pendulum-v1", states: {angle: 3, speed: 0}, names: {height: observation0}}
actuators: {torque: {range: [-2, 2], safe: 0}}
sensors: {height: {reads: height, range: [-1, 1]}, speed: {reads: speed, range: [-8, 8]}}
"""
    path, torques = write_file(tmp_path / "s.yaml", scenario), [2, 2, -1, 0.5]
    env = gymnasium.make("Pendulum-v1").unwrapped
    env.m, env.state = 1.5, np.array([3.0, 0.0])
    expected = [env.step([torque])[0][[0, 2]] for torque in np.repeat(torques, 2)][1::2]
    np.testing.assert_allclose(simulate_commands(load_scenario(path), torques)[1][1:, 0], expected, rtol=1e-5)
    for message, changes in {
        "does not divide": {"period": "70 ms"},
        "its state has 2 values": {"plant.states.extra": 0},
        "Discrete": {"plant.code": "gymnasium:CartPole-v1"},
        "doesn't exist": {"plant.code": "gymnasium:Nothing-v1"},
    }.items():
        with pytest.raises(InputError, match=message):
            check(path, changes=changes)


@pytest.mark.parametrize(
    ("version", "step", "edits"),
    [
        (2, 0.25, {'stopTime="40"': 'stepSize="0.25"'}),
        (2, 0.05, {'stopTime="40"': 'stepSize="0.05"'}),
        (3, 0.5, {"<CoSimulation": '<CoSimulation fixedInternalStepSize="0.5"'}),
    ],
)
def test_an_fmu_is_stepped_at_its_fixed_step(tmp_path, allow_code, version, step, edits):
    path = build_fmu(tmp_path, version, edits=edits, fixed_step=step)
    inflows = generate_steps(12, 4, low=0.3, high=1.5)
    plant_batch, levels = simulate_commands(load_scenario(path), inflows)
    expected = integrate_levels(levels[0, 0, 0], plant_batch.parameters[0, 0], inflows)
    np.testing.assert_allclose(levels[:, 0, 0], expected, rtol=1e-5)
    with pytest.raises(InputError, match="period: must be a multiple of the FMU's fixed step"):
        check(path, changes={"period": "0.32 s"})


def test_fmu_temperatures_take_an_offset_unless_they_are_relative(tmp_path, allow_code):
    edits = {'unit="m" ': 'unit="K" ', 'unit="m/s"': 'unit="K" relativeQuantity="true"'}
    path = build_fmu(tmp_path, edits=edits)
    in_celsius = {
        "plant.states.h": {"start": 20, "unit": "degC"},
        "actuators.inflow.unit": "degC",
        "sensors.level": {"unit": "degC", "range": [-50, 50]},
    }
    plant_batch, readings = simulate_commands(load_scenario(path, in_celsius), [1.5] * 3)
    expected = np.array(integrate_levels(293.15, plant_batch.parameters[0, 0], [1.5] * 3)) - 273.15
    np.testing.assert_allclose(readings[:, 0, 0], expected, atol=1e-4)
    with pytest.raises(InputError, match="the state h is in degC"):
        check(path, changes=in_celsius | {"sensors.level.unit": "K"})


@pytest.mark.parametrize(
    ("rate", "difference"),
    [
        ("inflow - outlet * sqrt(max(h, 0))", None),
        ("1.4 - inflow - outlet * sqrt(max(h, 0))", "has the opposite sign"),
        ("30 * (inflow - 0.7) + 0.7 - outlet * sqrt(max(h, 0))", "times as large"),
    ],
    ids=["agrees", "sign", "gain"],
)
def test_check_names_rough_rates_that_disagree_with_the_code(tmp_path, allow_code, rate, difference):
    warnings = check(build_fmu(tmp_path), changes={"plant.rates.h": rate})["warnings"]
    disagreements = [warning for warning in warnings if "stage rough and stage fine disagree" in warning]
    assert [difference in warning for warning in disagreements] == [True] * bool(difference)


class RandomLoadEnv(gymnasium.Env):
    action_space = observation_space = gymnasium.spaces.Box(-10, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.load, self.gain, self.state = self.np_random.uniform(-1, 1), 99.0, np.zeros(1)
        return self.state, {}

    def step(self, action):
        self.state = 0.5 * self.state + self.gain * action + self.load
        return self.state, 0.0, False, False, {}


def test_each_episode_of_an_environment_has_its_own_seed(tmp_path, allow_code, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("RandomLoad-v0", RandomLoadEnv)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    text = """
period: 1 s
episode: 10 s
parameters: {gain: 2}
plant: {code: "gymnasium:RandomLoad-v0", states: {x: 0}}
actuators: {u: {range: [-2, 2], safe: 0}}
sensors: {y: {reads: x, range: [-10, 10]}}
"""
    plant_batch = create_plant_batch(load_scenario(write_file(tmp_path / "s.yaml", text)), 16, copy_count=2)

    def draw_loads(seed):
        plant_batch.reseed(seed)
        plant_batch.step(np.ones((16, 1)))
        return (plant_batch.truth[:, 0] - 2).tolist()

    loads = draw_loads(1)
    assert max(map(abs, loads)) < 1
    assert loads[:8] == loads[8:]
    assert len({*loads, *draw_loads(2)}) == 16
    assert draw_loads(1) == loads
