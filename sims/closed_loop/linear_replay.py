"""Gradients through an engine or the user's code: its rollout, replayed with finite-difference Jacobians."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...deploy.control.array_backend import Array
from .finite_differences import JacobianEstimator
from .numpy_backend import SIMULATION, SimulationBackend
from .plant_batch import SimulatorReading

RECORDED_FIELDS = ("simulator.state", "simulator.variables", "simulator.diverged", "inputs")


class RecordedPeriod(NamedTuple):
    jacobian: Array  # [plants, next state and variables, state and inputs]
    inputs: Array
    variables: Array
    diverged: Array


@dataclass(frozen=True)
class ReplayedDynamics:
    """Its state is the deviation from the recorded state."""

    substeps: int
    backend: SimulationBackend = SIMULATION

    def advance_period(
        self, memory: SimulatorReading, inputs: Array, trace: bool, context: RecordedPeriod
    ) -> tuple[SimulatorReading, Array]:
        # [dx', dy] = J [dx, u - u_recorded]
        deviation = self.backend.join_columns([memory.state, inputs.mean(axis=1) - context.inputs])
        result, state_count = (context.jacobian * deviation[:, None]).sum(axis=-1), memory.state.shape[1]
        variables = context.variables + result[:, state_count:]
        fractions = np.arange(1, self.substeps + 1)[:, None] / self.substeps if trace else 1.0
        rows = memory.variables[:, None] + fractions * (variables - memory.variables)[:, None]
        return SimulatorReading(result[:, :state_count], variables, context.diverged), rows


def linearize_rollout(
    estimator: JacobianEstimator, parameters: Array, rows: dict[str, Array], stride: int
) -> RecordedPeriod:
    """From `RECORDED_FIELDS`. Each Jacobian serves `stride` periods, and is taken in the middle of them."""
    states, variables, diverged, inputs = (rows[name] for name in RECORDED_FIELDS)
    period_count, jacobians = len(states) - 1, []
    for start in range(0, period_count, stride):
        index = (start + min(start + stride, period_count) - 1) // 2
        stencil = estimator.evaluate_stencil(parameters, np.hstack([states[index], inputs[index + 1]]))
        jacobian = stencil.compute_differences(
            np.concatenate([stencil.next_state, stencil.variables], axis=-1)
        )
        # A plant with no finite derivative is diverging, and contributes no gradient.
        jacobians.append(np.where(np.isfinite(jacobian).all(axis=(1, 2), keepdims=True), jacobian, 0))
    return RecordedPeriod(
        np.repeat(jacobians, stride, axis=0)[:period_count], inputs[1:], variables[1:], diverged[1:]
    )
