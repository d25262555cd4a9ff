"""Small plants with closed-form answers, shared by the tests."""

import numpy as np
import yaml

from bumpless.plant.scenario.loader import load_scenario
from bumpless.sims.closed_loop import tiered_execution
from bumpless.sims.closed_loop.plant_batch import PlantBatch
from bumpless.sims.stage_resolver import resolve_stages

LAG = """\
name: lag
period: 1 s
episode: 40 s
parameters:
  gain: {value: 2, vary: 20%}
  tau: 5
plant:
  states:
    x: {start: [4, 6]}
  rates:
    x: (gain * u - x) / tau
actuators:
  u: {range: [0, 10], start: 2.5, safe: 0}
sensors:
  y: {reads: x, range: [-5, 25]}
goals:
  y: {setpoint: [4, 12], changes_every: 20 s, tolerance: 0.1}
"""


def build_link_xml(name, mass=1.0, centre="0 0 0", inertia=0.01):
    moments = f'ixx="{inertia}" iyy="{inertia}" izz="{inertia}" ixy="0" ixz="0" iyz="0"'
    inertial = f'<inertial><origin xyz="{centre}"/><mass value="{mass}"/><inertia {moments}/></inertial>'
    return f'<link name="{name}">{inertial if mass else ""}</link>'


def build_joint_xml(name, kind, parent, child, axis="0 1 0", position="0 0 0", rpy="0 0 0", extra=""):
    limit = '<limit lower="-1000" upper="1000" effort="0" velocity="0"/>' if kind == "prismatic" else ""
    return (
        f'<joint name="{name}" type="{kind}"><parent link="{parent}"/><child link="{child}"/>'
        f'<origin xyz="{position}" rpy="{rpy}"/><axis xyz="{axis}"/>{limit}{extra}</joint>'
    )


def build_robot_xml(*parts):
    return f'<robot name="test"><link name="base"/>{"".join(parts)}</robot>'


CART = build_robot_xml(
    build_link_xml("cart"), build_joint_xml("rail", "prismatic", "base", "cart", axis="1 0 0")
)
PENDULUM = build_robot_xml(
    build_link_xml("rod", centre="0 0 -1"),
    build_joint_xml("pivot", "continuous", "base", "rod"),
    build_link_xml("tip", mass=0),
    build_joint_xml("weld", "fixed", "rod", "tip", position="0 0 -1.2"),
)


def load_scenario_text(directory, text, changes=None):
    path = directory / "scenario.yaml"
    path.write_text(text)
    return load_scenario(path, changes)


def build_mechanism_scenario(
    directory, model, drives, reads, engine="mujoco", step=0.001, period=0.01, changes=None
):
    """Actuators `u0`... and sensors `y0`... on a model's quantities."""
    name = "model.xml" if model.startswith("<mujoco") else "model.urdf"
    (directory / name).write_text(model)
    data = {
        "period": period,
        "episode": 100 * period,
        "plant": {"model": name},
        "actuators": {
            f"u{i}": {"drives": quantity, "range": [-100, 100], "safe": 0}
            for i, quantity in enumerate(drives)
        },
        "sensors": {f"y{i}": {"reads": quantity, "range": [-100, 100]} for i, quantity in enumerate(reads)},
        "goals": {"y0": {"setpoint": 0, "tolerance": 0.1}},
        "stages": [{"name": "only", "simulator": engine, "step": step}],
    }
    return load_scenario_text(directory, yaml.safe_dump(data), changes)


def create_plant_batch(scenario, plant_count=1, seed=0, **options):
    return PlantBatch(scenario, resolve_stages(scenario)[-1], plant_count, seed, **options)


def simulate_constant_command(plant_batch, command, period_count, attribute="truth"):
    """[periods, plants, sensors] under a constant command."""
    rows = []
    for _ in range(period_count):
        plant_batch.step(np.broadcast_to(np.float32(command), plant_batch.applied.shape))
        rows.append(getattr(plant_batch, attribute).copy())
    return np.array(rows)


def force_tier(monkeypatch, is_compiled):
    """Every batch of equation plants that is created afterwards is compiled at once, or never."""
    monkeypatch.setattr(tiered_execution, "_COMPILATION_THRESHOLD", 0 if is_compiled else np.inf)
