"""Animates a mechanism as an SVG line drawing, which needs no renderer or video encoder."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import mujoco
import numpy as np

from ...sims.simulator import Doubles

WIDTH, _MAX_HEIGHT, _MARGIN = 900, 280, 22
_MAX_FRAME_COUNT = 150
_DURATION_RANGE_S = (6.0, 15.0)
# The world axes of each view: horizontal, vertical, and depth, which is projected obliquely.
_VIEWS = {"from the side (x, z)": (0, 2, 1), "from the end (y, z)": (1, 2, 0), "from above (x, y)": (0, 1, 2)}
_DEPTH_SCALE, _VERTICAL_WEIGHT = 0.3, 100.0
_ROD_TYPES = (mujoco.mjtGeom.mjGEOM_CAPSULE.value, mujoco.mjtGeom.mjGEOM_CYLINDER.value)


class Animation(NamedTuple):
    """SVG path data. By controller, `links` and `masses` hold one path per frame, joined by semicolons."""

    links: dict[str, str]
    masses: dict[str, str]
    rails: str
    height: int
    view: str
    duration_s: float
    speed: float  # Relative to real time.
    ruler: tuple[float, int]  # A length in metres and in pixels.


def build_animation(model: Any, states: Mapping[str, Doubles], period_s: float) -> Animation:
    """`states` is one episode [steps, states] per controller."""
    step_count = len(next(iter(states.values())))
    frames = np.linspace(0, step_count - 1, min(step_count, _MAX_FRAME_COUNT)).round().astype(int)
    skeletons = {role: compute_skeleton(model, rows[frames, : model.nq]) for role, rows in states.items()}
    variance = np.sum([links.var(axis=0).sum(axis=(0, 1)) for links, _ in skeletons.values()], axis=0)
    # Side views are easier to recognize, so the top view is used only if there is little vertical motion.
    view = max(_VIEWS, key=lambda name: (variance * [1, 1, _VERTICAL_WEIGHT])[list(_VIEWS[name][:2])].sum())
    projection = np.zeros((3, 2))
    projection[list(_VIEWS[view])] = np.array([[1, 0], [0, -1], [_DEPTH_SCALE, -_DEPTH_SCALE]])
    rails = _compute_rails(model)
    parts = [rails, *(part for skeleton in skeletons.values() for part in skeleton)]
    points = np.vstack([part.reshape(-1, 3) for part in parts]) @ projection
    low, high = points.min(axis=0), points.max(axis=0)
    size = np.maximum(high - low, 1e-3)
    scale = float(np.min((np.array([WIDTH, _MAX_HEIGHT]) - 2 * _MARGIN) / size))
    height = round(size[1] * scale) + 2 * _MARGIN

    def format_path(segments: Doubles) -> str:
        projected = (segments @ projection - (low + high) / 2) * scale + [WIDTH / 2, height / 2]
        rows = projected.reshape(-1, 4).tolist()
        return "".join(f"M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" for x1, y1, x2, y2 in rows)

    duration_s = float(np.clip(step_count * period_s, *_DURATION_RANGE_S))
    ruler_m = 10.0 ** np.floor(np.log10(WIDTH / 4 / scale))
    links = {role: ";".join(map(format_path, segments)) for role, (segments, _) in skeletons.items()}
    masses = {role: ";".join(map(format_path, centres)) for role, (_, centres) in skeletons.items()}
    speed, ruler = step_count * period_s / duration_s, (ruler_m, round(ruler_m * scale))
    return Animation(links, masses, format_path(rails), height, view, duration_s, speed, ruler)


def compute_skeleton(model: Any, positions: Doubles) -> tuple[Doubles, Doubles]:
    """Links, and centres of mass as segments of no length. Each is [frames, segments, 2 ends, xyz]."""
    data = mujoco.MjData(model)
    parents = model.body_parentid
    on_rails = model.jnt_bodyid[_find_rail_joints(model)]
    attached = [body for body in range(1, model.nbody) if parents[body] and body not in on_rails]
    moving_bodies = np.flatnonzero((model.body_mass > 0) & (model.body_weldid > 0))
    rods = np.flatnonzero(np.isin(model.geom_type, _ROD_TYPES))
    spokes = _compute_spokes(model)
    links, masses = [], []
    for position in positions:
        data.qpos[:] = position
        mujoco.mj_kinematics(model, data)
        half_rods = data.geom_xmat[rods][:, 2::3] * model.geom_size[rods, 1:2]
        hubs = data.xipos[list(spokes)]
        rotated_spokes = [data.xmat[body].reshape(3, 3) @ spoke for body, spoke in spokes.items()]
        ends = [
            (data.xpos[parents[attached]], data.xpos[attached]),
            (data.xpos[moving_bodies], data.xipos[moving_bodies]),
            (data.xpos[model.site_bodyid], data.site_xpos),
            (data.geom_xpos[rods] - half_rods, data.geom_xpos[rods] + half_rods),
            (hubs, hubs + np.reshape(rotated_spokes, (-1, 3))),
        ]
        links.append(np.concatenate([np.stack(pair, axis=1) for pair in ends]))
        masses.append(np.stack([data.xipos[moving_bodies]] * 2, axis=1))
    return np.array(links), np.array(masses)


def _find_rail_joints(model: Any) -> Any:
    slides = model.jnt_type == mujoco.mjtJoint.mjJNT_SLIDE.value
    return np.flatnonzero(slides & (model.body_weldid[model.body_parentid[model.jnt_bodyid]] == 0))


def _compute_reference_pose(model: Any) -> Any:
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    return data


def _compute_rails(model: Any) -> Doubles:
    data = _compute_reference_pose(model)
    joints = [joint for joint in _find_rail_joints(model) if model.jnt_limited[joint]]
    travel = model.jnt_range[joints] - model.qpos0[joints, None]
    return np.asarray(data.xanchor[joints, None] + travel[..., None] * data.xaxis[joints, None])


def _compute_spokes(model: Any) -> dict[int, Doubles]:
    """A marker vector, in the body's frame, per balanced rotor, whose rotation is otherwise invisible."""
    data, spokes = _compute_reference_pose(model), {}
    for joint in np.flatnonzero(model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE.value):
        body, axis = int(model.jnt_bodyid[joint]), model.jnt_axis[joint]
        children = model.body_parentid == body
        offsets = np.vstack([data.xipos[body], data.xpos[children]]) - data.xanchor[joint]
        directions = np.vstack([offsets, data.xaxis[children[model.jnt_bodyid]]])
        if np.allclose(np.cross(directions, data.xaxis[joint]), 0):
            normal = np.cross(axis, np.eye(3)[np.abs(axis).argmin()])
            spokes[body] = normal / np.linalg.norm(normal) * 0.25 * model.stat.extent
    return spokes
