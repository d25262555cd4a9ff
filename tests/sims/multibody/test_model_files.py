"""Real and irregular model files."""

from importlib.util import find_spec

import mujoco
import numpy as np
import pytest

from bumpless.api import check, new, plc
from bumpless.plant.errors import InputError
from bumpless.plant.scenario.loader import load_scenario
from support.fitting_fixtures import run_command, simulate_commands, write_file
from support.plant_fixtures import build_joint_xml, build_link_xml, build_robot_xml

ENGINES = ["mujoco", "pybullet"] if find_spec("pybullet") else ["mujoco"]
REAL_MODELS = [
    "pendulum/*/urdf/*.urdf",
    "kuka_kr16/*/urdf/*.urdf",
    "kuka_iiwa14/iiwa14.xml",
    "kuka_iiwa14/scene.xml",
]
ARM = """
<mujoco><compiler angle="radian"/><option timestep="0.001" integrator="implicitfast"/>
  <asset><mesh file="lost.stl"/></asset>
  <worldbody><body name="upper"><joint name="shoulder" axis="0 1 0" damping="0.3"/>
    <inertial pos="0.2 0 0" mass="2" diaginertia="0.02 0.02 0.02"/>
    <geom type="mesh" mesh="lost" contype="0" conaffinity="0"/>
    <body name="hand" pos="0.4 0 0"><joint name="wrist" axis="0 1 0"/>
      <inertial pos="0.01 0 0" mass="0.3" diaginertia="1e-4 1e-4 1e-4"/>
      <body name="tool"><joint name="spin" axis="1 0 0"/>
        <inertial pos="0 0 0" mass="0.1" diaginertia="1e-3 1e-3 1e-3"/>
  </body></body></body></worldbody>
  <actuator>
    <position joint="shoulder" kp="30" kv="2" gear="2" ctrlrange="-1 1" forcerange="-8 8"/>
    <position joint="wrist" kp="500" kv="50"/>
    <velocity joint="spin" kv="0.5"/>
  </actuator>
</mujoco>"""
ARM_SCENARIO = """
period: 20 ms
plant: {model: arm.xml}
parameters: {shoulder.damping: 0.3, hand.mass: 0.6}
actuators:
  lift: {drives: shoulder.position, unit: deg, range: [-90, 90], safe: hold}
  spin: {drives: spin.velocity, range: [-5, 5], safe: 0}
sensors:
  shoulder: {reads: shoulder.position, range: [-3, 3]}
  wrist: {reads: wrist.position, range: [-3, 3]}
  spin: {reads: spin.position, range: [-9, 9]}
"""


@pytest.mark.parametrize("engine", ENGINES)
def test_a_models_own_servos_act_as_they_do_in_mujoco_itself(tmp_path, engine):
    write_file(tmp_path / "arm.xml", ARM)
    stages = {"stages": [{"name": "only", "simulator": engine, "step": "1 ms"}]}
    commands = np.repeat([[20.0, 3], [-60, -1]], 20, axis=0)  # The second is beyond the control range.
    actual = simulate_commands(
        load_scenario(write_file(tmp_path / "s.yaml", ARM_SCENARIO), stages), commands
    )[1][1:, 0]
    without_meshes = "\n".join(line for line in ARM.splitlines() if "lost" not in line)
    model = mujoco.MjModel.from_xml_string(
        without_meshes.replace('"0.3" diag', '"0.6" diag').replace("1e-4", "2e-4")
    )
    data, expected = mujoco.MjData(model), []
    for lift, spin in commands:
        data.ctrl[:] = 2 * np.radians(lift), 0, spin
        mujoco.mj_step(model, data, 20)
        expected.append(data.qpos.copy())
    assert np.ptp(expected, axis=0)[[0, 2]].min() > 0.8
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("names", [("1", "00_rail"), ("a-b", "a_b"), ("x²", "2")])
def test_a_draft_works_whatever_the_joints_are_named(tmp_path, names):
    model = build_robot_xml(
        build_link_xml("1st"),
        build_joint_xml(names[0], "prismatic", "base", "1st", "1 0 0"),
        build_link_xml("2nd"),
        build_joint_xml(names[1], "prismatic", "1st", "2nd"),
    )
    path = new(tmp_path / "draft", model=write_file(tmp_path / "axes.urdf", model))[0]
    assert [warning for warning in check(path)["warnings"] if "not installed" not in warning] == []
    positions = simulate_commands(load_scenario(path), [[0.2, -0.1]] * 100)[1]
    assert positions[-1, 0] == pytest.approx([0.2, -0.1], abs=1e-3)


@pytest.mark.parametrize("pattern", REAL_MODELS)
def test_a_real_model_is_drafted_checked_and_equal_in_both_engines(tmp_path, shared_data, pattern):
    path, equipment, *_ = new(tmp_path, model=next(shared_data.glob(pattern)))
    result = check(path)
    has_servos = "iiwa" in pattern
    assert [stage["simulator"] for stage in result["stages"]] == [ENGINES[0 if has_servos else -1], "mujoco"]
    assert [note for note in result["warnings"] if "so this stage runs in MuJoCo" not in note] == []
    assert plc(path, equipment)
    commands = [
        [
            0.3 * actuator.range[0] + 0.7 * actuator.range[1]
            for actuator in load_scenario(path).actuators.values()
        ]
    ] * 15
    motions = [
        simulate_commands(
            load_scenario(path, {"stages": [{"name": "only", "simulator": engine, "step": "2 ms"}]}), commands
        )[1]
        for engine in ENGINES
    ]
    assert np.ptp(motions[0], axis=0).min() > 0.05
    np.testing.assert_allclose(motions[0], motions[-1], atol=1e-3)


def test_the_panda_draft_reports_missing_inertias_and_its_fingers_are_coupled(tmp_path, shared_data, capfd):
    code, result = run_command(
        capfd, "new", tmp_path, "--model", next(shared_data.glob("panda/*/urdf/*.urdf"))
    )
    assert code == 0
    assert "made up" in result["warnings"][0]
    with pytest.raises(InputError, match=r"plant\.links\.panda_link1"):
        check(tmp_path, changes={"plant.links": None})
    other = {"sensors.other": {"reads": "panda_finger_joint2.position", "range": [0, 0.04]}}
    scenario = load_scenario(tmp_path, other)
    assert any("mimic" in note or "not installed" in note for note in check(scenario)["warnings"])
    fingers = simulate_commands(
        scenario, [[actuator.range[1] for actuator in scenario.actuators.values()]] * 40
    )[1][[0, -1], 0, -2:]
    assert fingers[1, 0] > fingers[0, 0] + 0.005
    assert fingers[:, 1] == pytest.approx(fingers[:, 0], abs=1e-3)


@pytest.mark.parametrize("name", ["broken.urdf", "broken.xml", "broken.fmu", "robot.xacro"])
def test_new_writes_nothing_for_a_file_that_it_cannot_use(tmp_path, name):
    with pytest.raises(InputError, match=name):
        new(tmp_path / "new", model=write_file(tmp_path / name, "<robot"))
    assert not (tmp_path / "new").exists()


def test_new_reports_the_reason_that_a_model_is_unsupported(tmp_path):
    model = '<mujoco><worldbody><body name="ball"><freejoint/><geom size="1"/></body></worldbody></mujoco>'
    with pytest.raises(InputError, match=r"ball\.xml: ball has a free or ball joint; use hinges and slides$"):
        new(tmp_path / "new", model=write_file(tmp_path / "ball.xml", model))
