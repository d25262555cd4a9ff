"""The data of the plots and the animation, against geometry and closed forms."""

import re

import mujoco
import numpy as np
import pytest

from bumpless.policies.report.animation import build_animation, compute_skeleton
from bumpless.policies.report.response_plots import compute_step_responses
from support import report_fixtures as fixtures

CART = """
<mujoco><worldbody><body pos="0 0 2">
  <joint type="slide" axis="{along}" range="-3 3"/><inertial pos="0 0 0" mass="1" diaginertia="1 1 1"/>
  <body><joint axis="{about}"/><inertial pos="0 0 -1.5" mass="1" diaginertia="1 1 1"/></body>
</body></worldbody></mujoco>
"""


def build_cart(slide_axis="1 0 0", hinge_axis="0 1 0"):
    return mujoco.MjModel.from_xml_string(CART.format(along=slide_axis, about=hinge_axis))


def test_the_load_position_matches_the_kinematics():
    _, masses = compute_skeleton(build_cart(), np.array([[0.5, 0.3]]))
    assert masses[0, :, 0] == pytest.approx(
        np.array([[0.5, 0, 2], [0.5 - 1.5 * np.sin(0.3), 0, 2 - 1.5 * np.cos(0.3)]])
    )


@pytest.mark.parametrize(
    ("slide_axis", "hinge_axis", "view"), [("1 0 0", "0 1 0", "(x, z)"), ("0 1 0", "1 0 0", "(y, z)")]
)
def test_the_view_shows_the_plane_of_motion_and_is_to_scale(slide_axis, hinge_axis, view):
    states = np.column_stack([np.linspace(-1, 1, 20), np.linspace(0, 0.4, 20)])
    animation = build_animation(build_cart(slide_axis, hinge_axis), {"policy": states}, 0.5)
    assert view in animation.view
    assert animation.speed == 1
    frames = [
        np.array(re.findall(r"[-\d.]+", frame), float) for frame in animation.masses["policy"].split(";")
    ]
    per_metre = animation.ruler[1] / animation.ruler[0]
    assert frames[-1][0] - frames[0][0] == pytest.approx(2 * per_metre, rel=0.01)
    assert frames[0][5] - frames[0][1] == pytest.approx(1.5 * per_metre, rel=0.01)


def test_steps_of_any_size_and_sign_are_normalized_to_the_same_curve(tmp_path):
    _, _, signal_spec = fixtures.build_fixture(tmp_path, fixtures.INTEGRATOR, {"push": "0"})
    setpoint = np.repeat([500.0, 540, 510, 512, 600, 700], [30, 30, 30, 30, 3, 4])
    value, error = 0.0, []
    for target in setpoint:
        value += (target - value) / 2
        error.append(target - value)
    traces = {"error": np.array(error), "setpoint": setpoint, "changed": np.diff(setpoint, prepend=0) != 0}
    # The first is the episode's start, the fourth is too small, and the last two do not hold long enough.
    responses = compute_step_responses(
        signal_spec, {key: values[:, None, None] for key, values in traces.items()}, 0, 5
    )
    np.testing.assert_allclose(responses.T, [[0, 50, 75, 87.5, 93.75, 96.875]] * 2, atol=1e-6)
