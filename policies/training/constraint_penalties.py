"""Penalties for the `accept` limits in the polish. Each weight grows while its limit is violated."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...deploy.control.array_backend import Array
from ...plant.parsing.field_types import compute_width
from ...plant.scenario.goals import GoalAcceptance
from ...plant.scenario.root_model import Scenario
from ..step_metrics import compute_long_hold_periods, detect_large_steps

# Penalties start at this fraction of a limit, as a margin for unseen episodes.
_LIMIT_FRACTION = 0.8
_INITIAL_WEIGHT, _WEIGHT_GROWTH, _MAX_WEIGHT = 1.0, 2.0, 64.0


class HoldState(NamedTuple):
    periods: Array  # [plants, 1]: since the last change of a setpoint.
    step_sizes: Array  # [plants, goals], in tolerances; 0 unless the hold started with a large step.


class ConstraintPenalties:
    def __init__(self, scenario: Scenario) -> None:
        limits = [scenario.accept.goals.get(name, GoalAcceptance()) for name in scenario.goals]
        self._goals, self._actuators = list(scenario.goals), list(scenario.actuators)
        self._tolerances = np.array([goal.tolerance for goal in scenario.goals.values()])
        default_s = compute_long_hold_periods(scenario) * scenario.period
        settling_s, self._overshoot, max_error = _LIMIT_FRACTION * np.transpose(
            [
                (limit.settling_time or default_s, limit.overshoot or 0, limit.max_error or 0)
                for limit in limits
            ]
        )
        self._settling_periods, self._max_error = settling_s / scenario.period, max_error / self._tolerances
        self._spans = np.array([compute_width(actuator.range) for actuator in scenario.actuators.values()])
        self.initial_weights: dict[str, list[float]] = {
            "settling_time": [_INITIAL_WEIGHT * bool(limit.settling_time) for limit in limits],
            **{measure: [0.0] * len(limits) for measure in ("overshoot", "max_error", "time_in_band")},
            "travel": [0.0] * len(scenario.actuators),
        }

    def raise_weights(self, weights: dict[str, list[float]], unmet: list[tuple[str, str]]) -> None:
        for subject, measure in unmet:
            # The offset and success rates both depend on settling before the end of a hold.
            row = weights[measure if subject else "settling_time"]
            for index, name in enumerate(self._actuators if measure == "travel" else self._goals):
                if subject in (name, ""):
                    row[index] = min(max(_WEIGHT_GROWTH * row[index], _INITIAL_WEIGHT), _MAX_WEIGHT)

    def compute_penalty(
        self,
        weights: dict[str, Array],
        hold: HoldState,
        starts: tuple[Array, Array],
        errors: Array,
        moves: Array,
    ) -> tuple[Array, HoldState]:
        """[periods, plants]. `starts` has `changed` and `start_errors` from before each period."""

        def advance_hold(hold: HoldState, row: tuple[Array, Array]) -> tuple[HoldState, HoldState]:
            is_new, sizes = (
                row[0].any(axis=1, keepdims=True),
                detect_large_steps(*row, self._tolerances) / self._tolerances,
            )
            hold = HoldState(
                jnp.where(is_new, 0, hold.periods + 1), jnp.where(is_new, sizes, hold.step_sizes)
            )
            return hold, hold

        errors = errors / self._tolerances
        hold, (periods, sizes) = jax.lax.scan(advance_hold, hold, jax.lax.stop_gradient(starts))
        band_excess, is_late = (
            jnp.clip(abs(errors) - _LIMIT_FRACTION**2, 0, 3),
            periods >= self._settling_periods,
        )
        excesses = {
            "settling_time": band_excess * is_late,
            "time_in_band": band_excess,
            "overshoot": jax.nn.relu(-errors * jnp.sign(sizes) - self._overshoot * abs(sizes)),
            "max_error": jax.nn.relu(abs(errors) - self._max_error) * ((sizes == 0) | is_late),
            "travel": 10 * abs(moves) / self._spans,
        }
        return sum((excesses[key] * row).sum(axis=-1) for key, row in weights.items()), hold
