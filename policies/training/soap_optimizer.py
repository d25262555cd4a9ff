"""Adam in the eigenbasis of each layer's gradient statistics (SOAP: Vyas and others, 2024).

The features are strongly correlated and each gradient costs a rollout, so the extra arithmetic is negligible
and saves most of the updates.
"""

import numpy as np

from ...deploy.control.array_backend import Floats

_MOMENTUM, _DECAY = 0.8, 0.98
_BASIS_INTERVAL = 5  # Updates between eigendecompositions.


class SoapOptimizer:
    """For one layer, as the matrix [weight, bias]."""

    def __init__(self, output_count: int, input_count: int) -> None:
        shape = output_count, input_count + 1
        self._mean, self._square = np.zeros((2, *shape), np.float32)
        self._covariances = [np.zeros((size, size), np.float32) for size in shape]
        self._bases, self._update_count = [np.eye(size, dtype=np.float32) for size in shape], 0

    def compute_direction(self, gradient: Floats) -> Floats:
        # direction = L (L' mean R / sqrt(square)) R', with L and R the eigenvectors of E[G G'] and E[G' G]
        (left, right), self._update_count = self._bases, self._update_count + 1
        self._mean += (1 - _MOMENTUM) * (gradient - self._mean)
        self._square += (1 - _DECAY) * ((left.T @ gradient @ right) ** 2 - self._square)
        deviation = np.sqrt(self._square / (1 - _DECAY**self._update_count))
        rotated = left.T @ self._mean @ right / (1 - _MOMENTUM**self._update_count)
        direction = left @ (rotated / (deviation + 1e-4 * deviation.max() + 1e-20)).clip(-1, 1) @ right.T
        for covariance, factor in zip(self._covariances, (gradient, gradient.T), strict=True):
            covariance += (1 - _DECAY) * (factor @ factor.T - covariance)
        if self._update_count % _BASIS_INTERVAL == 1:
            self._bases = [np.linalg.eigh(covariance).eigenvectors for covariance in self._covariances]
            self._square = (self._bases[0].T @ left) ** 2 @ self._square @ (right.T @ self._bases[1]) ** 2
        return np.asarray(direction)
