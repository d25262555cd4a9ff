"""Derived signals and goal errors, computed identically in the policy, the guard and the cost."""

import numpy as np

from ...plant.scenario.validation import format_setpoint_name
from .array_backend import NUMPY, AngleWrapper, Array, ArrayBackend
from .signal_spec import SignalSpec


class SignalCalculator:
    def __init__(self, signal_spec: SignalSpec, backend: ArrayBackend = NUMPY) -> None:
        self.signal_spec = signal_spec
        self.backend = backend
        signals = signal_spec.signals
        self.names = list(signals)
        self.wrap_angles = AngleWrapper([signal.turn for signal in signals.values()], backend)
        self.wrap_goal_angles = AngleWrapper(
            [signals[n].turn if n in signals else 0.0 for n in signal_spec.goals], backend
        )
        weights = np.zeros((len(signals), len(signal_spec.goals)))
        for column, (name, goal) in enumerate(signal_spec.goals.items()):
            for source, weight in ({name: 1.0} if name in signals else goal.estimate or {}).items():
                weights[self.names.index(source), column] = weight
        self.goal_weights = weights
        self._weights = backend.make_constant(weights)
        offsets = [goal.offset for goal in signal_spec.goals.values()]
        self._offsets = backend.make_constant(offsets) if any(offsets) else None

    def build_scope(self, values: Array, setpoint: Array) -> dict[str, Array]:
        """Map each name that expressions can use to its column."""
        scope = {name: values[..., i] for i, name in enumerate(self.names[: values.shape[-1]])}
        return scope | {
            format_setpoint_name(name): setpoint[..., i] for i, name in enumerate(self.signal_spec.setpoints)
        }

    def compute_signals(self, measured: Array, setpoint: Array) -> Array:
        """[..., signals]: the sensors, then the derived signals."""
        derived = self.signal_spec.derived
        if not derived:
            return measured
        scope = self.build_scope(measured, setpoint)
        for name, signal in derived.items():
            scope[name] = signal.value.evaluate(scope, self.backend.xp, self.backend.dtype)
        return self.backend.join_columns(
            [measured, self.backend.stack_columns([scope[name] for name in derived], measured)]
        )

    def compute_goal_values(self, values: Array) -> Array:
        goals = values @ self._weights
        return goals if self._offsets is None else goals + self._offsets

    def compute_errors(self, goal_values: Array, setpoint: Array) -> Array:
        """[..., goals]: setpoint minus value."""
        goal_count = len(self.signal_spec.goals)
        targets = setpoint if len(self.signal_spec.setpoints) == goal_count else setpoint[..., :goal_count]
        return self.wrap_goal_angles(targets - goal_values)
