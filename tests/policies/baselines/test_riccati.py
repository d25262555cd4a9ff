import numpy as np
import pytest
from scipy.linalg import solve_discrete_are

from bumpless.policies.baselines.lqr import solve_riccati


@pytest.mark.parametrize("spectral_radius", [0.5, 0.9999, 1.5])
def test_the_solution_matches_scipy(spectral_radius):
    generator = np.random.default_rng(0)
    transition, control = generator.normal(size=(6, 6)), generator.normal(size=(6, 2))
    transition *= spectral_radius / np.abs(np.linalg.eigvals(transition)).max()
    cost = np.diag([100.0, 1, 0, 0, 0, 0.01])
    expected = solve_discrete_are(transition, control, cost, np.eye(2))
    assert solve_riccati(transition, control @ control.T, cost) == pytest.approx(expected, rel=1e-7)


def test_an_uncontrollable_unstable_mode_raises():
    with pytest.raises(np.linalg.LinAlgError):
        solve_riccati(np.diag([1.1, 0.5]), np.diag([0.0, 1]), np.eye(2))
