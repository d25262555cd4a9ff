import math

import numpy as np
import pytest

from bumpless.plant.errors import InputError
from bumpless.plant.scenario.loader import apply_changes, load_scenario
from bumpless.sims.stage_resolver import resolve_stages
from support.paths import REPOSITORY_ROOT
from support.plant_fixtures import (
    CART,
    PENDULUM,
    build_joint_xml,
    build_link_xml,
    build_mechanism_scenario,
    build_robot_xml,
    create_plant_batch,
    simulate_constant_command,
)

ARM = build_robot_xml(
    build_link_xml("a", 2, "0.1 0.02 0.2"),
    build_joint_xml("first", "continuous", "base", "a", "0 0 1"),
    build_link_xml("spacer", 0.5, "0 0.1 0"),
    build_joint_xml("bolted", "fixed", "a", "spacer", position="0 0 0.3", rpy="0.3 0 0.2"),
    build_link_xml("b", 1.5, "0.2 0 0.05", 0.03),
    build_joint_xml(
        "second", "continuous", "spacer", "b", position="0.1 0 0.1", rpy="0 1.5707963267948966 0"
    ),
    build_link_xml("c", 1, "0.1 0.1 0"),
    build_joint_xml("third", "prismatic", "b", "c", "0.6 0 0.8", position="0.4 0 0"),
)
OFFSET_JOINTS = """<mujoco><worldbody><body name="a" pos="0 0 1" euler="10 20 30">
<joint name="first" axis="0 1 0" pos="0.1 0 0.2" ref="15"/><joint name="second" axis="1 0 0" pos="0 0.1 0"/>
<inertial pos="0.2 0.1 -0.3" mass="2" fullinertia="0.05 0.04 0.03 0.004 0.002 0.001"/>
<body name="b" pos="0.3 0 0" euler="0 40 0"><joint name="third" axis="0 1 1" pos="0 0 0.1"/>
<geom type="box" size="0.1 0.05 0.2" pos="0 0 -0.2"/></body></body></worldbody></mujoco>"""
JOINTS = ["first", "second", "third"]


@pytest.fixture(params=["mujoco", "pybullet"])
def engine(request):
    if request.param == "pybullet":
        pytest.importorskip("pybullet")
    return request.param


def test_a_free_pendulum_keeps_its_period_and_amplitude(tmp_path, engine):
    changes = {"plant.start.pivot.position": 0.05}
    angle = simulate_constant_command(
        create_plant_batch(
            build_mechanism_scenario(
                tmp_path, PENDULUM, ["pivot.effort"], ["pivot.position"], engine, changes=changes
            )
        ),
        0,
        650,
    )[:, 0, 0]
    falling = np.flatnonzero((angle[:-1] > 0) & (angle[1:] <= 0))
    assert np.diff(falling).mean() * 0.01 == pytest.approx(math.tau * math.sqrt(1.01 / 9.81), rel=0.005)
    assert angle[-220:].max() == pytest.approx(0.05, rel=0.005)


@pytest.mark.parametrize("model", [ARM, OFFSET_JOINTS], ids=["urdf", "mjcf"])
def test_the_engines_agree(tmp_path, model):
    pytest.importorskip("pybullet")
    drives, reads = [f"{name}.effort" for name in JOINTS], [f"{name}.position" for name in JOINTS]
    changes = {"parameters": {"b.mass": {"vary": "50%"}}}
    engines = ["mujoco", "pybullet"]
    plant_batches = [
        create_plant_batch(build_mechanism_scenario(tmp_path, model, drives, reads, name, changes=changes), 3)
        for name in engines
    ]
    assert [plant_batch.stage.simulator for plant_batch in plant_batches] == engines
    mujoco, pybullet = (
        simulate_constant_command(plant_batch, [0.3, -0.2, 0.1], 50) for plant_batch in plant_batches
    )
    assert np.abs(mujoco[-1] - mujoco[0]).min() > 0.01
    assert pybullet == pytest.approx(mujoco, abs=1e-6)


def test_a_scaled_mass_matches_a_model_compiled_with_scaled_inertia(tmp_path, engine):
    def simulate_wheel(mass, inertia, changes=None):
        wheel = build_robot_xml(
            build_link_xml("wheel", mass, "0.1 0 0", inertia),
            build_joint_xml("axle", "continuous", "base", "wheel", "0 0 1"),
        )
        return simulate_constant_command(
            create_plant_batch(
                build_mechanism_scenario(
                    tmp_path, wheel, ["axle.effort"], ["axle.velocity"], engine, changes=changes
                )
            ),
            1,
            10,
        )

    scaled = simulate_wheel(2, 0.3, {"parameters": {"wheel.mass": {"value": 3}}})
    assert scaled == pytest.approx(simulate_wheel(3, 0.45), rel=1e-9)
    assert scaled[-1, 0, 0] == pytest.approx(0.1 / (0.45 + 3 * 0.1**2))


def test_a_payload_on_a_massless_frame_is_a_point_mass(tmp_path, engine):
    changes = {"parameters": {"tip.mass": {"value": 2}}}
    scenario = build_mechanism_scenario(
        tmp_path, PENDULUM, ["pivot.effort"], ["pivot.velocity"], engine, changes=changes
    )
    assert simulate_constant_command(create_plant_batch(scenario), 1, 1)[0, 0, 0] == pytest.approx(
        0.01 / (1.01 + 2 * 1.2**2), rel=1e-3
    )


def test_the_tip_agrees_with_the_angle_read_in_the_same_step(tmp_path, engine):
    reads = ["pivot.position", "tip.x", "tip.z"]
    scenario = build_mechanism_scenario(
        tmp_path, PENDULUM, ["pivot.effort"], reads, engine, changes={"plant.start.pivot.velocity": 50}
    )
    angle, x, z = simulate_constant_command(create_plant_batch(scenario), 0, 1)[0, 0]
    assert (x, z) == pytest.approx((-1.2 * math.sin(angle), -1.2 * math.cos(angle)), abs=1e-12)


def test_only_the_named_joint_moves_whatever_the_order(tmp_path, engine):
    slides = build_robot_xml(
        build_link_xml("a"), build_joint_xml("first", "prismatic", "base", "a", "1 0 0"),
        build_link_xml("spacer"), build_joint_xml("bolted", "fixed", "a", "spacer"),
        build_link_xml("b"), build_joint_xml("second", "prismatic", "spacer", "b", "0 1 0"),
        build_link_xml("c"), build_joint_xml("third", "continuous", "b", "c", "0 0 1"),
    )  # fmt: skip
    drives, reads = [f"{name}.effort" for name in reversed(JOINTS)], [f"{name}.velocity" for name in JOINTS]
    plant_batch = create_plant_batch(build_mechanism_scenario(tmp_path, slides, drives, reads, engine), 3)
    plant_batch.step(np.eye(3))
    assert plant_batch.truth == pytest.approx(np.array([[0, 0, 1], [0, 0.005, 0], [0.0025, 0, 0]]), abs=1e-9)


def test_friction_damping_and_the_brake_match_the_analytic_deceleration(tmp_path, engine):
    def measure_final_speed(changes, braking=False):
        changes = changes | {"plant.start.rail.velocity": 1, "actuators.u0.brake": 0.6}
        plant_batch = create_plant_batch(
            build_mechanism_scenario(
                tmp_path, CART, ["rail.effort"], ["rail.velocity"], engine, changes=changes
            )
        )
        for step in range(100):
            plant_batch.step(np.zeros((1, 1)), np.array([braking and step < 50]))
        return plant_batch.truth[0, 0]

    assert measure_final_speed({"parameters": {"rail.friction": 0.25}}) == pytest.approx(0.75, rel=1e-3)
    assert measure_final_speed({"parameters": {"rail.damping": 0.5}}) == pytest.approx(
        math.exp(-0.5), rel=1e-3
    )
    assert measure_final_speed({"parameters": {"rail.friction": 0.25}}, braking=True) == pytest.approx(
        0.45, rel=1e-3
    )


def test_a_velocity_drive_follows_up_to_its_effort(tmp_path, engine):
    changes = {
        "plant.joints.rail.drive": {"bandwidth": "20 Hz", "max_effort": 2},
        "actuators.u0.unit": "mm/s",
    }
    changes["actuators.u0.range"] = [-1000, 1000]
    scenario = build_mechanism_scenario(
        tmp_path, CART, ["rail.velocity"], ["rail.velocity", "rail.effort"], engine, 0.01, changes=changes
    )
    readings = simulate_constant_command(create_plant_batch(scenario), 1000, 100)[:, 0]
    assert readings[19] == pytest.approx([0.4, 2])
    assert readings[-1] == pytest.approx([1, 0], abs=1e-4)


def test_a_position_drive_starts_holding_against_gravity_and_moves_at_its_bandwidth(tmp_path, engine):
    changes = {
        "plant.joints.pivot.drive": {"bandwidth": "10 rad/s", "max_effort": 500},
        "plant.start.pivot.position": 1,
    }
    plant_batch = create_plant_batch(
        build_mechanism_scenario(
            tmp_path, PENDULUM, ["pivot.position"], ["pivot.position"], engine, changes=changes
        )
    )
    assert simulate_constant_command(plant_batch, plant_batch.applied, 20) == pytest.approx(1)
    moved = (simulate_constant_command(plant_batch, 1.1, 150)[:, 0, 0] - 1) / 0.1
    assert moved[9] == pytest.approx(1 - math.exp(-1), abs=0.06)
    assert moved[-1] == pytest.approx(1, abs=1e-3)


def test_signals_convert_from_si_or_are_refused(tmp_path):
    changes = {"sensors.y0.unit": "mm/s", "actuators.u0.unit": "kN"}
    scenario = build_mechanism_scenario(tmp_path, CART, ["rail.effort"], ["rail.velocity"], changes=changes)
    assert simulate_constant_command(create_plant_batch(scenario), 0.001, 10)[-1, 0, 0] == pytest.approx(100)
    with pytest.raises(InputError, match=r"sensors\.y0\.unit: cannot convert m/s to rad"):
        create_plant_batch(apply_changes(scenario, {"sensors.y0.unit": "rad"}))


def test_a_joint_locks_at_the_declared_position(tmp_path):
    reads = ["c.x", "c.y", "c.z"]
    locked, started = (
        create_plant_batch(
            build_mechanism_scenario(tmp_path, ARM, ["first.effort"], reads, changes=changes)
        ).truth
        for changes in ({"plant.joints.second.locked": 0.7}, {"plant.start.second.position": 0.7})
    )
    assert locked == pytest.approx(started)


def test_a_moving_link_without_inertia_is_named_and_can_be_supplied(tmp_path, engine):
    massless = build_robot_xml(
        build_link_xml("cart", mass=0), build_joint_xml("rail", "prismatic", "base", "cart", "1 0 0")
    )
    scenario = build_mechanism_scenario(tmp_path, massless, ["rail.effort"], ["rail.velocity"], engine)
    with pytest.raises(
        InputError, match=r"no inertia for the moving link cart; supply it as `plant\.links\.cart"
    ):
        create_plant_batch(scenario)
    supplied = apply_changes(scenario, {"plant.links.cart": {"mass": 4, "inertia": [1, 1, 1]}})
    assert simulate_constant_command(create_plant_batch(supplied), 1, 1)[0, 0, 0] == pytest.approx(0.0025)


def build_rated_cart(effort=0, velocity=0, mass=1, axis="1 0 0", travel=1000, extra=""):
    rail = build_joint_xml("rail", "prismatic", "base", "cart", axis, extra=extra).replace(
        "1000", str(travel)
    )
    rail = rail.replace('effort="0" velocity="0"', f'effort="{effort}" velocity="{velocity}"')
    return build_robot_xml(build_link_xml("cart", mass), rail, "<gazebo><sensor:camera/></gazebo>")


def build_plant_batch(directory, model, drive, reads, engine, changes=None, step=0.001):
    plant_batch = create_plant_batch(
        build_mechanism_scenario(directory, model, [drive], reads, engine, step, changes=changes)
    )
    assert plant_batch.stage.simulator == engine
    return plant_batch


@pytest.mark.parametrize("step", [0.001, 0.01])
def test_dry_friction_and_a_brake_hold_without_creep(tmp_path, engine, step):
    model = build_rated_cart(extra='<dynamics friction="7"/>')
    plant_batch = build_plant_batch(
        tmp_path, model, "rail.effort", ["rail.position"], engine, {"actuators.u0.brake": 30}, step
    )
    assert simulate_constant_command(plant_batch, 6, 100) == pytest.approx(0, abs=1e-5)
    for _ in range(20):
        plant_batch.step(np.full((1, 1), 30), np.array([True]))
    assert plant_batch.truth == pytest.approx(0, abs=2e-5)


def test_the_rated_effort_limits_an_actuator_and_a_drive_but_no_disturbance(tmp_path, engine):
    model, reads = build_rated_cart(effort=3), ["rail.velocity", "rail.effort"]
    drive = {"plant.joints.rail.drive": {"bandwidth": "5 Hz", "max_effort": 50}}
    load = {"disturbances.wind": {"drives": "rail.effort", "range": [5, 5]}}
    for field, changes, expected in (("effort", {}, 3), ("velocity", drive, 3), ("effort", load, 8)):
        plant_batch = build_plant_batch(tmp_path, model, f"rail.{field}", reads, engine, changes)
        assert simulate_constant_command(plant_batch, 40, 100)[-1, 0] == pytest.approx([expected, expected])
        assert "exceeds the model's limit on rail.effort, which holds: [-3, 3]" in plant_batch.stage.note


@pytest.mark.parametrize("field", ["effort", "velocity"])
def test_the_rated_speed_holds_in_both_directions(tmp_path, engine, field):
    changes = {"plant.joints.rail.drive": {"bandwidth": "5 Hz", "max_effort": 10}}
    model = build_rated_cart(velocity=1.5)
    plant_batch = build_plant_batch(tmp_path, model, f"rail.{field}", ["rail.velocity"], engine, changes)
    for command in (10, -10):
        assert simulate_constant_command(plant_batch, command, 100)[-1, 0, 0] == pytest.approx(
            0.15 * command, abs=0.011
        )


def test_a_heavy_load_rests_on_its_end_stop(tmp_path, engine):
    model = build_rated_cart(mass=8000, axis="0 0 1", travel=0.2)
    plant_batch = build_plant_batch(tmp_path, model, "rail.effort", ["rail.position"], engine, step=0.01)
    assert simulate_constant_command(plant_batch, 0, 150)[-1, 0, 0] == pytest.approx(-0.2, abs=0.005)


def build_finger(name, mimic=""):
    return build_link_xml(f"{name}_link") + build_joint_xml(
        name, "prismatic", "cart", f"{name}_link", "1 0 0", extra=mimic
    )


@pytest.mark.parametrize(
    ("locked", "position", "reads", "expected"),
    [
        ("first", 0.1, ["second", "third"], [0.25, -0.25]),
        ("third", -0.25, ["first", "second"], [0.1, 0.25]),
    ],
)
def test_locking_a_joint_holds_every_joint_coupled_to_it(tmp_path, locked, position, reads, expected):
    model = build_robot_xml(
        build_link_xml("cart"),
        build_joint_xml("rail", "prismatic", "base", "cart", "1 0 0"),
        build_finger("first"),
        build_finger("second", '<mimic joint="first" multiplier="2" offset="0.05"/>'),
        build_finger("third", '<mimic joint="second" multiplier="-1"/>'),
    )
    reads, changes = [f"{name}.position" for name in reads], {f"plant.joints.{locked}.locked": position}
    plant_batch = build_plant_batch(tmp_path, model, "rail.effort", reads, "mujoco", changes)
    assert simulate_constant_command(plant_batch, 20, 50)[:, 0] == pytest.approx(
        np.tile(expected, (50, 1)), abs=1e-6
    )


@pytest.mark.parametrize(
    "extra",
    [
        "",
        '<tendon><fixed stiffness="5"><joint joint="second" coef="1"/><joint joint="third" coef="1"/>'
        "</fixed></tendon>",
    ],
    ids=["second joint of its body", "in a tendon"],
)
def test_a_locked_mjcf_joint_is_where_it_would_start(tmp_path, extra):
    model, reads = OFFSET_JOINTS.replace("</mujoco>", f"{extra}</mujoco>"), ["b.x", "b.y", "b.z"]
    locked, started = (
        build_plant_batch(tmp_path, model, "first.effort", reads, "mujoco", changes).truth
        for changes in ({"plant.joints.second.locked": 0.7}, {"plant.start.second.position": 0.7})
    )
    assert locked == pytest.approx(started)


def test_locking_keeps_a_weld_of_a_body_with_the_joints_name(tmp_path):
    model = """<mujoco><worldbody><body name="lift"><joint name="lift" type="slide" axis="1 0 0"/>
    <joint name="up" type="slide" axis="0 0 1"/><geom size="0.1"/></body></worldbody>
    <equality><weld body1="lift"/></equality></mujoco>"""
    plant_batch = build_plant_batch(
        tmp_path, model, "up.effort", ["up.position"], "mujoco", {"plant.joints.lift.locked": True}
    )
    assert simulate_constant_command(plant_batch, 0, 50) == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("example", ["gantry_crane", "gantry_crane_hoist", "pendulum", "robot_arm"])
def test_the_examples_keep_pybullet_for_their_rough_stage(example):
    pytest.importorskip("pybullet")
    stages = resolve_stages(load_scenario(REPOSITORY_ROOT / "configs" / f"{example}.yaml"))
    assert [(stage.simulator, stage.note) for stage in stages] == [("pybullet", ""), ("mujoco", "")]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"sensors.y0.reads": "rial.position"}, "did you mean 'rail.position'"),
        ({"actuators.u0.drives": "rail.velocity"}, "needs `plant.joints.rail: {drive"),
        ({"actuators.u0.safe": "hold"}, "keeps the joint moving"),
        ({"parameters": {"rail.friction": {"vary": "10%"}}}, "a percentage of zero"),
        ({"plant.model": "absent.urdf"}, "no such file"),
    ],
)
def test_binding_errors_name_their_cause(tmp_path, changes, expected):
    with pytest.raises(InputError) as caught:
        create_plant_batch(
            build_mechanism_scenario(tmp_path, CART, ["rail.effort"], ["rail.position"], changes=changes)
        )
    assert expected in str(caught.value)


def test_a_start_in_degrees_is_refused_with_its_radians(tmp_path):
    changes = {"plant.joints.pivot.range": [0, 1.6], "plant.start": {"pivot.position": [5, 85]}}
    scenario = build_mechanism_scenario(
        tmp_path, PENDULUM, ["pivot.effort"], ["pivot.position"], changes=changes
    )
    with pytest.raises(InputError, match=r"if you meant deg, write \[0.08727, 1.484\]"):
        create_plant_batch(scenario)
