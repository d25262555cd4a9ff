"""Thresholds on a model's RMS error, as fractions of the standard deviation of the logged readings."""

GOOD_MISFIT = 0.25  # Below this, a free run over whole logs is accepted without trying windows.
POOR_MISFIT = 0.35  # Above this, `fit` warns that the equations do not describe the plant.

# The remaining thresholds apply to the error in excess of the noise.
NEGLIGIBLE_ERROR = 0.03
MAX_EXPLAINED_ERROR = 0.15  # Above this, a refit widens the training ranges.
MAX_COVERABLE_ERROR = 0.5  # Above this, a refit is rejected unless the error is small for the sensor's range.
