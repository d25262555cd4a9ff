"""Estimates a PLC loop's stiction from the amplitude of its hunting, if the fit cannot match the phase."""

import numpy as np

from ..simulator import Doubles
from .estimation import Estimate

_TRIAL_COUNT = 24


def estimate_stiction(estimate: Estimate, slot: int) -> float | None:
    """Return the size whose hunting has the power of the logged one, or None if the fit matches the phase.

    Out-of-phase hunting has a larger error than no hunting, so least squares underestimates the size.
    """
    problem, space = estimate.problem, estimate.problem.space
    low, high = space.decode_vector(np.array([space.low, space.high]))[:, space.index_by_key[slot, None]]
    sizes, value_rows = np.linspace(low, high, _TRIAL_COUNT), estimate.build_rows(2 + _TRIAL_COUNT)
    value_rows[1, :, slot], value_rows[2:, :, slot] = 0, sizes[:, None]
    errors = np.nan_to_num(problem.simulation.compute_errors(value_rows)) / problem.signal_std
    fitted_power, stiction_free_power = _compute_correlated_power(errors[:2])
    if fitted_power < stiction_free_power / 2:
        return None
    hunting_power = np.maximum.accumulate(_compute_correlated_power(errors[2:] - errors[1]))
    return float(np.interp(stiction_free_power, hunting_power, sizes))


def _compute_correlated_power(errors: Doubles) -> Doubles:
    """Return each trial's autocorrelation at a lag of one sample, which excludes white noise."""
    return np.asarray((errors[:, 1:] * errors[:, :-1]).mean(axis=(1, 2)))
