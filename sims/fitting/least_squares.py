"""Bounded Levenberg-Marquardt on the simulation error, with each Jacobian from one batch of simulations.

SciPy's `least_squares` tries one step at a time and solves sparse problems iteratively. Here several
damping factors share a batch, and the block-arrow normal equations of many windows are solved exactly.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from ..simulator import Doubles, Ids
from .decision_variables import DecisionSpace, VariableKey
from .open_loop_simulation import OpenLoopSimulation
from .parameter_layout import ParameterLayout
from .windows import LogWindow

_DAMPING_FACTORS = np.array([0.03, 1.0, 30.0])
_DIFFERENCE_STEP = 1e-6
_MAX_ERROR = 1e4  # In units of `signal_std`. Replaces larger errors, and the NaN of a diverged simulation.
_BLOCK_COUNT = 30
# Stop if the cost falls by less than this fraction in this many iterations: friction makes it nonsmooth.
_STALL_FRACTION, _STALL_ITERATIONS = 0.02, 5
_GRID_SIZE = 16


class LeastSquaresProblem:
    """Minimizes sum((error / error_std)^2) + sum(((vector - prior_mean) / prior_std)^2)."""

    def __init__(
        self, layout: ParameterLayout, windows: list[LogWindow], fixed_values: Mapping[int, float] = {}
    ) -> None:
        self.layout, self.windows = layout, windows
        self.simulation = OpenLoopSimulation(layout, windows)
        self.space = space = DecisionSpace(layout, windows, fixed_values)
        self.sample_counts = np.maximum(self.simulation.has_reading.sum(axis=0), 1)
        readings = np.ma.masked_invalid(self.simulation.readings)
        sensor_widths = np.array([np.ptp(sensor.range) for sensor in layout.scenario.sensors.values()])
        self.signal_std: Doubles = np.maximum(readings.std(axis=0).filled(0), 1e-4 * sensor_widths)
        self.error_std = 0.1 * self.signal_std
        self.prior_mean, self.prior_std = space.guess, space.prior_std.copy()
        slots = layout.list_stiction_slots()
        self._stiction_indices = [index for (slot, _), index in space.index_by_key.items() if slot in slots]
        self._delay_indices: list[int] = []  # Variables that affect a transport delay.

    def compute_errors(self, vectors: Doubles) -> Doubles:
        return self._compute_bounded_errors(self.space.build_rows(vectors))

    def compute_rmse(self, vector: Doubles) -> Doubles:
        errors = self.compute_errors(vector[None])[0]
        return np.asarray(np.sqrt(np.square(errors).sum(axis=0) / self.sample_counts))

    def compute_rms_effect(self, value_rows: Doubles) -> Doubles:
        """Return each sensor's RMS change from the first trial, summed in quadrature over the others."""
        errors = self.simulation.compute_errors(value_rows)
        squared_changes = np.nansum(np.square(errors[1:] - errors[0]), axis=(0, 1))
        return np.asarray(np.sqrt(squared_changes / self.sample_counts))

    def compute_costs(self, vectors: Doubles) -> Doubles:
        return self._sum_costs(self.compute_errors(vectors), vectors)

    def set_prior_std(self, key: VariableKey, physical_std: float) -> None:
        index = self.space.index_by_key[key]
        self.prior_std[index] = physical_std / self.space.compute_slopes(self.prior_mean)[index]

    def update_weights(self, vector: Doubles, min_bias_fraction: float = 0.0) -> None:
        """Set `error_std` from each sensor's errors, inflated for autocorrelation by block means.

        `min_bias_fraction` is the minimum block mean to assume, as a fraction of `signal_std`.
        """
        all_errors = self.compute_errors(vector[None])[0]
        for column, signal_std in enumerate(self.signal_std):
            if len(errors := all_errors[self.simulation.has_reading[:, column], column]):
                blocks = np.array_split(errors, min(_BLOCK_COUNT, len(errors)))
                block_variance = np.mean([block.sum() ** 2 / len(block) for block in blocks])
                min_variance = (min_bias_fraction * signal_std) ** 2 * len(errors) / len(blocks)
                variance = max(np.mean(errors**2), block_variance, min_variance, (1e-5 * signal_std) ** 2)
                self.error_std[column] = variance**0.5

    def build_normal_equations(self, vector: Doubles) -> tuple[Any, Doubles, float]:
        """Return half the sparse Gauss-Newton Hessian, half the gradient, and the cost."""
        space, steps = self.space, self._choose_difference_steps(vector)
        indices = space.index_table[:, space.variable_slots]
        trials = _perturb_slots(vector, indices.T, steps)
        value_rows, base_trials = space.build_rows(trials), np.zeros(indices.shape[1], int)
        if stiction_slots := self.layout.loop_stiction_slots:
            # A PLC loop with stiction hunts chaotically, so other slots are differentiated without stiction.
            is_smooth = np.append(~np.isin(space.variable_slots, stiction_slots), True)
            value_rows, base_trials[is_smooth[:-1]] = np.concatenate([value_rows, value_rows[:1]]), -1
            value_rows[1 + np.flatnonzero(is_smooth)[:, None], :, stiction_slots] = 0
        errors = self._compute_bounded_errors(value_rows)
        residuals = (errors / self.error_std).reshape(len(value_rows), -1)
        columns = np.repeat(indices[self.simulation.window_index], errors.shape[2], axis=0)
        differences = (residuals[1 : len(trials)] - residuals[base_trials]).T
        slopes = np.where(columns >= 0, differences / steps[columns], 0)
        sparsity = np.maximum(columns, 0).ravel(), np.arange(len(columns) + 1) * columns.shape[1]
        jacobian = sparse.csr_array((slopes.ravel(), *sparsity), shape=(len(columns), len(vector)))
        hessian = (jacobian.T @ jacobian + sparse.diags_array(self.prior_std**-2)).tocsc()
        gradient = jacobian.T @ residuals[0] + (vector - self.prior_mean) / self.prior_std**2
        return hessian, gradient, float(self._sum_costs(errors[:1], vector[None])[0])

    def minimize_cost(self, vector: Doubles, max_iterations: int = 60, frozen: Sequence[int] = ()) -> Doubles:
        """Return the local minimum reached from `vector` without changing the indices in `frozen`."""
        low, high, damping = self.space.low, self.space.high, 1e-3
        recent_costs: deque[float] = deque([np.inf], _STALL_ITERATIONS)
        for _ in range(max_iterations if len(vector) else 0):
            hessian, gradient, cost = self.build_normal_equations(vector)
            recent_costs.append(cost)
            is_at_bound = (vector <= low) & (gradient > 0) | (vector >= high) & (gradient < 0)
            free = np.setdiff1d(np.flatnonzero(~is_at_bound), frozen).astype(int)
            # A small change of a rounded delay or of stiction may have no effect, so also step without them.
            smooth = np.setdiff1d(free, self._delay_indices + self._stiction_indices)
            subsets = [free, smooth] if 0 < len(smooth) < len(free) else [free]
            systems = [(subset, hessian[subset][:, subset]) for subset in subsets]
            while len(free) and damping < 1e6:
                trials = np.tile(vector, (len(subsets) * len(_DAMPING_FACTORS), 1))
                for index, ((subset, matrix), factor) in enumerate(product(systems, _DAMPING_FACTORS)):
                    damped = matrix.copy()
                    damped.setdiag(matrix.diagonal() * (1 + damping * factor))
                    trials[index, subset] -= spsolve(damped, gradient[subset])
                costs = self.compute_costs(trials := np.clip(trials, low, high))
                if costs.min() < cost:
                    break
                damping *= 1000
            else:
                break
            vector = trials[costs.argmin()]
            damping = max(damping * _DAMPING_FACTORS[costs.argmin() % len(_DAMPING_FACTORS)] / 2, 1e-10)
            if cost - costs.min() < 1e-5 * cost or recent_costs[0] - costs.min() < _STALL_FRACTION * cost:
                break
        return vector

    def run_multistart(self, vector: Doubles, start_count: int) -> Doubles:
        """Minimize from `vector` and from the best `start_count` sampled points; refine the best."""
        shared = [index for (_, scope), index in self.space.index_by_key.items() if scope is None]
        if not start_count or not shared:
            # Fit the initial conditions first, so that the shared values do not compensate for their error.
            return self._scan_stiction(self.minimize_cost(self.minimize_cost(vector, 3, frozen=shared)))
        samples = np.tile(vector, (16 * start_count, 1))
        # A Latin hypercube. `scipy.stats.qmc` takes longer to import than a small fit takes to solve.
        levels = np.linspace(self.space.low[shared], self.space.high[shared], 2 * len(samples) + 1)[1::2]
        samples[:, shared] = np.random.default_rng(0).permuted(levels, axis=0)
        costs = np.concatenate([self.compute_costs(batch) for batch in np.split(samples, start_count)])
        starts = vector, *samples[np.argsort(costs)[:start_count]]
        minima = np.array([self.minimize_cost(start, 25) for start in starts])
        # Within 2% of the cost, prefer the minimum that was reached from the user's values.
        best = minima[np.argmin(self.compute_costs(minima) * np.append(0.98, np.ones(start_count)))]
        return self._scan_stiction(self.minimize_cost(best))

    def _scan_stiction(self, vector: Doubles) -> Doubles:
        """The cost is nonsmooth in stiction, so search a grid, which is finer towards the lower bound."""
        for index in 2 * self._stiction_indices:
            low, high = self.space.low[index], self.space.high[index]
            trials = np.tile(vector, (1 + _GRID_SIZE, 1))
            trials[1:, index] = low + (high - low) * np.linspace(0, 1, _GRID_SIZE) ** 1.5
            vector = self.minimize_cost(trials[self.compute_costs(trials).argmin()], 15)
        return vector

    def _compute_bounded_errors(self, value_rows: Doubles) -> Doubles:
        limit, errors = _MAX_ERROR * self.signal_std, self.simulation.compute_errors(value_rows)
        return np.where(np.abs(errors) < limit, errors, limit)

    def _sum_costs(self, errors: Doubles, vectors: Doubles) -> Doubles:
        prior_cost = np.square((vectors - self.prior_mean) / self.prior_std).sum(axis=1)
        return np.asarray(np.square(errors / self.error_std).sum(axis=(1, 2)) + prior_cost)

    def _choose_difference_steps(self, vector: Doubles) -> Doubles:
        """A transport delay is rounded to `step_s`, so its variables must change it by at least that."""
        layout, space = self.layout, self.space
        steps = np.full(len(vector), _DIFFERENCE_STEP)
        # A delay can depend on an unlogged input, such as a flow, as well as on parameters.
        slots = space.variable_slots[space.variable_slots < layout.state_slots.start]
        indices = space.index_table[:, slots].T
        if layout.physics.delays and len(indices):
            value_rows = np.concatenate(space.build_rows(_perturb_slots(vector, indices, steps)))
            simulator = layout.start_simulator(layout.build_episodes(value_rows), layout.interval_s)
            columns = [layout.physics.variables.index(f"{name}.time") for name in layout.physics.delays]
            delays_s = simulator.read()[:, columns].reshape(1 + len(indices), indices.shape[1], -1)
            changes_s = np.nan_to_num(np.abs(delays_s[1:] - delays_s[0])).max(axis=2)
            max_change_s = np.zeros(len(vector))
            np.maximum.at(max_change_s, indices[indices >= 0], changes_s[indices >= 0])
            self._delay_indices = affected = np.flatnonzero(max_change_s).tolist()
            steps[affected] = np.minimum(_DIFFERENCE_STEP * layout.step_s / max_change_s[affected], 0.2)
        steps[self._stiction_indices] = (space.high - space.low)[self._stiction_indices] / (2 * _GRID_SIZE)
        return np.where(vector + steps > space.high, -steps, steps)


def _perturb_slots(vector: Doubles, indices: Ids, steps: Doubles) -> Doubles:
    """Return `vector`, followed by one perturbed copy for each row of `indices` [slots, windows].

    A window depends only on its own variables, so one trial perturbs the same slot in every window.
    """
    trials = np.tile(vector, (1 + len(indices), 1))
    for trial, row in zip(trials[1:], indices, strict=True):
        trial[row[row >= 0]] += steps[row[row >= 0]]
    return trials
