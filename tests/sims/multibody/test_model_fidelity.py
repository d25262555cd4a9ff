"""Every stage simulates an MJCF as a plain loop over `mj_step` does."""

from importlib.util import find_spec

import mujoco
import numpy as np
import pytest

from bumpless.plant.errors import InputError
from bumpless.plant.scenario.loader import apply_changes
from bumpless.sims.closed_loop.finite_differences import JacobianEstimator
from bumpless.sims.closed_loop.plant_batch import PlantBatch
from bumpless.sims.simulator_factory import compile_physics, get_backend
from bumpless.sims.stage_resolver import build_design_stage, resolve_stages
from bumpless.sims.step_response import compute_poles
from support.plant_fixtures import build_mechanism_scenario, create_plant_batch, simulate_constant_command

PERIOD_S = 0.02
MODEL_COUNT = 36
# Joint attributes, body attributes, and the contents of <option>.
PASSIVE_FEATURES = [
    ('damping="1"', "", ""),
    ('damping="0.2 1 0.5"', "", ""),
    ('armature="0.4"', "", ""),
    ('stiffness="9" springref="0.2"', "", ""),
    ('stiffness="30 0 200" springyield="0.05"', "", ""),
    ('range="-0.2 0.25"', "", ""),
    ('range="-0.1 0.1" solreflimit="-40 -2"', "", ""),
    ('frictionloss="0.5" solimpfriction="0.8 0.9"', "", ""),
    ('actuatorfrcrange="-1 1.5"', "", ""),
    ('ref="0.3"', "", ""),
    ("", 'gravcomp="0.8"', ""),
    ('actuatorgravcomp="true"', 'gravcomp="1"', ""),
    ("", "", '><flag gravity="disable"/'),
    ('damping="3"', "", '><flag damper="disable"/'),
    ('range="-0.1 0.1"', "", '><flag limit="disable"/'),
    ("", "", '><flag clampctrl="disable"/'),
    ("", "", '><flag sleep="enable"/'),
    ("", "", 'viscosity="2" density="500"><flag/'),
]
# The element, the field that it commands, and its `ctrl` per unit of that field.
ACTUATORS = [
    ("motor", "effort", 1),
    ('motor gear="-4" ctrlrange="-0.3 0.4"', "effort", -1 / 4),
    ('motor gear="10" armature="0.005" damping="0.01"', "effort", 1 / 10),
    ('motor forcerange="-1 2" delay="0.05" nsample="60"', "effort", 1),
    ('general dyntype="filter" dynprm="0.1" gainprm="2"', "effort", 1 / 2),
    ('position kp="10" kv="1" gear="2" forcerange="-3 3"', "position", 2),
    ('position kp="40" dampratio="1" timeconst="0.08"', "position", 1),
    ('position kp="40" kv="4" delay="0.013" nsample="20" interp="linear"', "position", 1),
    ('velocity kv="5" ctrlrange="-0.5 0.5"', "velocity", 1),
    ('intvelocity kp="40" kv="4" actrange="-1 1"', "velocity", 1),
    ('pid kp="30" kv="4" ki="20" slewmax="1" input="pos"', "position", 1),
]
AMPLITUDES = {"effort": 3.0, "position": 0.3, "velocity": 0.8}


def generate_model(seed):
    """The MJCF, and each joint's commanded field and `ctrl` per unit. The seeds cover every feature."""
    generator = np.random.default_rng(seed)
    joint_count = 1 + seed % 2
    features = [PASSIVE_FEATURES[seed // 2 % len(PASSIVE_FEATURES)], generator.choice(PASSIVE_FEATURES)]
    # Half of the models have only plain motors, which PyBullet may run.
    actuators = [ACTUATORS[(seed // 2 + index) % len(ACTUATORS)] for index in range(2)]
    actuators = actuators if seed % 2 else [ACTUATORS[seed // 2 % 2]]
    bodies = elements = ""
    for index, (joint, body, _) in enumerate(features[:joint_count]):
        kind = generator.choice(['type="hinge" axis="0 1 0"', 'type="slide" axis="1 0 0.05"'])
        bodies += (
            f'<body name="b{index}" pos="0 0 -0.4" {body}><joint name="j{index}" {kind} {joint}/>'
            f'<inertial pos="0.03 0 -0.3" mass="{generator.uniform(1, 2)}" diaginertia="0.3 0.3 0.2"/>'
        )
        elements += f'<{actuators[index][0]} joint="j{index}"/>'
    if seed % 3 == 0:
        elements += '<position joint="j0" kp="500" group="3"/>'
    integrator = generator.choice(["Euler", "RK4", "implicit", "implicitfast"])
    integrator = "Euler" if "sleep" in features[0][2] else integrator
    options = f'timestep="{generator.choice([0.001, 0.002, 0.004])}" integrator="{integrator}"'
    xml = (
        f'<mujoco><compiler angle="radian"/><option actuatorgroupdisable="3" {options} '
        f"{features[0][2] or '><flag/'}></option><worldbody>{bodies}{'</body>' * joint_count}</worldbody>"
        f"<actuator>{elements}</actuator></mujoco>"
    )
    return xml, [actuator[1:] for actuator in actuators]


def simulate_plain_mujoco(xml, controls):
    """[periods, positions then velocities]"""
    model = mujoco.MjModel.from_xml_string(xml)
    data, states = mujoco.MjData(model), []
    # An integrating servo starts by holding its joint, as the product's does.
    mujoco.mj_forward(model, data)
    for index in np.flatnonzero(model.actuator_dyntype == mujoco.mjtDyn.mjDYN_INTEGRATOR.value):
        data.act[model.actuator_actadr[index]] = data.actuator_length[index]
    for ctrl in controls:
        data.ctrl[: len(ctrl)] = ctrl
        mujoco.mj_step(model, data, round(PERIOD_S / model.opt.timestep))
        states.append([*data.qpos, *data.qvel])
    return np.array(states)


def build_scenario(directory, xml, drives, reads, amplitudes, changes=None):
    """With the default stages, and commands that start at 0."""
    changes = {"stages": None} | (changes or {})
    for index, amplitude in enumerate(amplitudes):
        changes |= {f"actuators.u{index}.range": [-amplitude, amplitude], f"actuators.u{index}.start": 0}
    return build_mechanism_scenario(directory, xml, drives, reads, period=PERIOD_S, changes=changes)


def simulate_stage(scenario, stage, commands):
    plant_batch = PlantBatch(scenario, stage, 1, seed=0)
    return np.array([simulate_constant_command(plant_batch, command, 1)[0, 0] for command in commands])


@pytest.mark.parametrize("seed", range(MODEL_COUNT))
def test_each_default_stage_matches_plain_mujoco(tmp_path, seed):
    xml, inputs = generate_model(seed)
    joints = [f"j{index}" for index in range(len(inputs))]
    drives = [f"{joint}.{field}" for joint, (field, _) in zip(joints, inputs, strict=True)]
    reads = [f"{joint}.{field}" for field in ("position", "velocity") for joint in joints]
    amplitudes = [AMPLITUDES[field] for field, _ in inputs]
    scenario = build_scenario(tmp_path, xml, drives, reads, amplitudes)
    levels = np.random.default_rng(seed).uniform(0.5, 1, (2, len(inputs))) * [[1], [-1]] * amplitudes
    commands = np.repeat(levels, 25, axis=0).astype(np.float32)
    expected = simulate_plain_mujoco(xml, commands.astype(float) * [scale for _, scale in inputs])
    rough, fine = stages = resolve_stages(scenario)
    assert fine.simulator == "mujoco"
    assert (rough.simulator == "mujoco") == ("so this stage runs in MuJoCo" in rough.note)
    np.testing.assert_allclose(simulate_stage(scenario, fine, commands), expected, atol=1e-7)
    positions = expected[:, : len(joints)]
    assert np.ptp(positions, axis=0).min() > 0.01
    for stage in (rough, build_design_stage(scenario, stages)):
        errors = simulate_stage(scenario, stage, commands)[:, : len(joints)] - positions
        assert (np.abs(errors) < 0.06 * np.ptp(positions, axis=0)).all(), stage


def build_slider(joint="", axis="1 0 0", actuators='<motor joint="rail"/>', option="", body="", extra=""):
    return (
        f'<mujoco><option {option}/><worldbody><body name="cart" {body}>'
        f'<joint name="rail" type="slide" axis="{axis}" {joint}/>'
        '<inertial pos="0 0 0" mass="1" diaginertia="0.01 0.01 0.01"/></body></worldbody>'
        f"{extra}<actuator>{actuators}</actuator></mujoco>"
    )


@pytest.mark.skipif(not find_spec("pybullet"), reason="needs PyBullet")
@pytest.mark.parametrize(
    ("xml", "changes", "expected_note"),
    [
        (build_slider(), {}, ""),
        (build_slider('range="-1 1" damping="0.5" frictionloss="0.4"'), {}, ""),
        (build_slider(actuators='<motor joint="rail" gear="3" ctrlrange="-1 1"/>'), {}, ""),
        (build_slider('stiffness="0.05"'), {}, "joint springs"),
        (build_slider('damping="0 0.1"'), {}, "damping"),
        (build_slider('damping="0.2 1 0.5"', "1 0 0.05"), {}, "damping"),
        (build_slider('range="-5 5" solreflimit="-10 -1"'), {}, "end stop"),
        (build_slider('frictionloss="2" solreffriction="1 1"'), {}, "rail.velocity differs"),
        (build_slider(), {"parameters.rail.armature": {"vary": [0, 0.5]}}, "rail.velocity differs"),
        (build_slider(), {"parameters.rail.stiffness": {"vary": [0, 1]}}, "rail.velocity differs"),
        (build_slider(actuators='<motor name="m" joint="rail" delay="0.1" nsample="50"/>'), {}, "actuator m"),
    ],
    ids=range(11),
)
def test_pybullet_runs_only_where_it_agrees_even_if_declared(tmp_path, xml, changes, expected_note):
    scenario = build_scenario(tmp_path, xml, ["rail.effort"], ["rail.position"], [5], changes)
    declared = apply_changes(
        scenario, {"stages": [{"name": "only", "simulator": "pybullet", "step": "2 ms"}]}
    )
    for stage in (resolve_stages(scenario)[0], resolve_stages(declared)[0]):
        assert stage.simulator == ("mujoco" if expected_note else "pybullet")
        assert expected_note in stage.note


@pytest.mark.parametrize(
    ("frequency_hz", "option", "changes"),
    [
        (50, 'timestep="0.0005"', {}),
        (160, 'timestep="0.0002"', {}),
        (400, "", {}),
        (160, 'timestep="0.0002"', {"stages": [{"name": "only", "step": "10 ms"}]}),
    ],
)
def test_a_stiff_spring_gets_a_stable_step(tmp_path, frequency_hz, option, changes):
    stiffness = (2 * np.pi * frequency_hz) ** 2
    xml = build_slider(f'stiffness="{stiffness}" damping="{frequency_hz}"', option=option)
    scenario = build_scenario(tmp_path, xml, ["rail.effort"], ["rail.position"], [10], changes)
    stages = resolve_stages(scenario)
    for stage in (*stages, build_design_stage(scenario, stages)):
        assert simulate_stage(scenario, stage, [8] * 30)[-1, 0] == pytest.approx(8 / stiffness, rel=0.01)


def test_a_long_period_is_resolved_or_refused_without_simulating_it(tmp_path):
    scenario = build_scenario(tmp_path, build_slider('damping="1"'), ["rail.effort"], ["rail.velocity"], [1])
    scenario = apply_changes(scenario, {"period": "30 s", "episode": "100 h"})
    assert simulate_stage(scenario, resolve_stages(scenario)[-1], [0.5])[0, 0] == pytest.approx(0.5)
    with pytest.raises(InputError, match=r"period: a period of .* needs more than 10,000 steps"):
        resolve_stages(apply_changes(scenario, {"period": "1 h"}))


DELAYED_SERVO = build_slider(
    actuators='<position joint="rail" kp="400" kv="40" timeconst="0.05" delay="0.07" nsample="35"/>'
)


def test_a_step_below_the_timestep_keeps_the_whole_delay(tmp_path):
    scenario = build_mechanism_scenario(
        tmp_path, DELAYED_SERVO, ["rail.position"], ["rail.position"], step=0.0005
    )
    positions = simulate_constant_command(create_plant_batch(scenario), 1, 9)[:, 0, 0]
    assert not positions[:7].any()
    assert positions[7] > 0


def test_a_delay_longer_than_the_trial_rollout_does_not_hide_a_stiff_servo(tmp_path):
    xml = build_slider(actuators='<position joint="rail" kp="4000" kv="300" delay="0.7" nsample="350"/>')
    scenario = build_scenario(tmp_path, xml, ["rail.position"], ["rail.position"], [1])
    expected = simulate_plain_mujoco(xml, np.ones((50, 1)))[:, :1]
    assert simulate_stage(scenario, resolve_stages(scenario)[0], [1] * 50) == pytest.approx(
        expected, abs=0.03
    )


def test_activations_and_delay_buffers_start_at_rest(tmp_path):
    changes = {"plant.start.rail.position": [1, 2]}
    plant_batch = create_plant_batch(
        build_mechanism_scenario(
            tmp_path, DELAYED_SERVO, ["rail.position"], ["rail.position"], changes=changes
        ),
        3,
    )
    simulate_constant_command(plant_batch, -5, 20)
    plant_batch.reset(np.array([False, True, False]))
    start = plant_batch.truth[1, 0]
    assert simulate_constant_command(plant_batch, plant_batch.applied, 20)[:, 1, 0] == pytest.approx(
        start, abs=1e-6
    )


def test_the_state_determines_the_trajectory_and_appears_in_the_jacobian(tmp_path):
    scenario = build_scenario(tmp_path, DELAYED_SERVO, ["rail.position"], ["rail.position"], [1])
    stage, physics = resolve_stages(scenario)[-1], compile_physics(scenario)
    original, restored = (
        get_backend("mujoco").create_simulator(physics, 1, stage.compute_timing(scenario)) for _ in range(2)
    )
    ids, parameters, commands = np.arange(1), np.zeros((1, 0)), np.sin(np.arange(20.0)).reshape(-1, 1, 1, 1)
    original.reset(ids, parameters, np.zeros((1, len(physics.starts))), np.zeros((1, 1)))
    for command in commands[:10]:
        original.step(command)
    restored.reset(ids, parameters, original.state, np.zeros((1, 1)))
    for command in commands[10:]:
        assert restored.step(command) == pytest.approx(original.step(command), abs=1e-12)
    assert np.isclose(
        compute_poles(JacobianEstimator(scenario, physics, stage, 1)), np.exp(-PERIOD_S / 0.05), atol=1e-4
    ).any()


@pytest.mark.parametrize("actuators", ["", '<motor joint="rail" gear="5"/>'])
@pytest.mark.parametrize("joint", ["", 'actuatorgravcomp="true"'])
def test_a_drive_starts_at_rest_under_gravity_compensation_and_a_spring(tmp_path, joint, actuators):
    xml = build_slider(f'stiffness="20" {joint}', "0 0 1", actuators, body='gravcomp="1"')
    changes = {
        "plant.joints.rail.drive": {"bandwidth": "1 Hz", "max_effort": 50},
        "plant.start.rail.position": 0.5,
    }
    plant_batch = create_plant_batch(
        build_mechanism_scenario(tmp_path, xml, ["rail.position"], ["rail.position"], changes=changes)
    )
    assert simulate_constant_command(plant_batch, 0.5, 30) == pytest.approx(0.5, abs=1e-9)


def test_a_brake_switches_a_servo_off_and_the_effort_reading_shows_it(tmp_path):
    xml = build_slider(actuators='<position joint="rail" kp="100" kv="20" forcerange="-30 30"/>')
    changes = {"actuators.u0.brake": 5}
    plant_batch = create_plant_batch(
        build_mechanism_scenario(
            tmp_path, xml, ["rail.position"], ["rail.position", "rail.effort"], changes=changes
        )
    )
    plant_batch.step(np.ones((1, 1)), np.array([True]))
    assert plant_batch.truth[0] == pytest.approx([0, 0])
    assert simulate_constant_command(plant_batch, 1, 1)[0, 0, 1] == pytest.approx(30)


@pytest.mark.parametrize(
    ("xml", "expected_speed", "expected_note"),
    [
        (build_slider(actuators='<motor joint="rail" ctrlrange="-2 2"/>'), 2, "limit on rail.effort"),
        (build_slider(actuators='<position name="s" joint="rail" kp="50" armature="1"/>'), 5, "servo s"),
        (
            build_slider(actuators='<motor name="m" joint="rail"/>', option='actuatorgroupdisable="0"'),
            0,
            "actuator m",
        ),
        (
            build_slider(
                actuators='<velocity name="t" tendon="rope" kv="100"/>',
                extra='<tendon><fixed name="rope"><joint joint="rail" coef="1"/></fixed></tendon>',
            ),
            0.1,
            "actuator t",
        ),
    ],
    ids=["limited", "replaced", "disabled", "tendon"],
)
def test_an_effort_command_is_subject_to_the_models_actuators(tmp_path, xml, expected_speed, expected_note):
    scenario = build_mechanism_scenario(tmp_path, xml, ["rail.effort"], ["rail.velocity"])
    assert simulate_constant_command(create_plant_batch(scenario), 10, 100)[-1, 0, 0] == pytest.approx(
        expected_speed
    )
    assert expected_note in resolve_stages(scenario)[-1].note
