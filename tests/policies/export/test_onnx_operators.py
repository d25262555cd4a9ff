from itertools import product

import numpy as np
import onnxruntime
import pytest

from bumpless.deploy.control.control_laws import ExpressionLawSpec
from bumpless.deploy.control.signal_spec import SignalSpec
from bumpless.deploy.safety.manifest import INPUT_NAMES
from bumpless.policies.export.onnx_exporter import trace_controller
from support.plant_fixtures import load_scenario_text

EXPECTED = {
    "atan2(y, z)": np.arctan2,
    "sinh(y) + cosh(z)": lambda y, z: np.sinh(y) + np.cosh(z),
    "sign(y) * log10(3 + z)": lambda y, z: np.sign(y) * np.log10(3 + z),
    "floor(y) + ceil(z) + y % 0.75": lambda y, z: np.floor(y) + np.ceil(z) + y % 0.75,
    "asin(y / 2) + acos(z / 2) + tan(y / 2)": lambda y, z: (
        np.arcsin(y / 2) + np.arccos(z / 2) + np.tan(y / 2)
    ),
    "y ** 3 if y >= z and y != 0 else max(z, -1)": lambda y, z: np.where(
        (y >= z) & (y != 0), y**3, z.clip(-1)
    ),
}
SCENARIO = """
period: 1 s
episode: 10 s
plant: {states: {x: {start: 0}}, rates: {x: u - x}}
actuators: {u: {range: [-100, 100], safe: 0}}
sensors: {y: {reads: x, range: [-9, 9]}, z: {reads: x, range: [-9, 9]}}
goals: {y: {setpoint: 0, tolerance: 1}}
"""


@pytest.mark.parametrize("text", EXPECTED)
def test_an_exported_expression_equals_numpy_on_the_axes_and_in_every_quadrant(tmp_path, text):
    signal_spec = SignalSpec.from_scenario(load_scenario_text(tmp_path, SCENARIO))
    graph = trace_controller(signal_spec, ExpressionLawSpec(commands={"u": text}), None, None)
    measured = np.array(list(product([-1.7, -0.3, 0, 0.5, 1.3], repeat=2)), np.float32)
    ones = np.ones((len(measured), 1), np.float32)
    memory = np.hstack([ones, ones, 0 * ones, 0 * ones])  # The handover is complete.
    inputs = dict(zip(INPUT_NAMES, (measured, ones, ones, ones, memory), strict=True))
    command = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"]).run(None, inputs)[0]
    np.testing.assert_allclose(command[:, 0], EXPECTED[text](*measured.T), atol=1e-5)
