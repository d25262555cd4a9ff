"""Refuses a simulation buffer that is too large, before it is allocated."""

from ..plant.errors import KeyPath
from ..plant.scenario.root_model import Scenario

MAX_BUFFER_BYTES = 10**9


def require_buffer_size(
    scenario: Scenario, path: KeyPath, plant_count: int, values_per_plant: float, content: str
) -> None:
    """`path` is the key that the error names, and `content` describes the float64 values."""
    size = 8 * plant_count * values_per_plant
    if size > MAX_BUFFER_BYTES:
        raise scenario.make_error(
            path,
            f"{values_per_plant:,.0f} {content} for each of {plant_count:,} plants would take "
            f"{size / 1e9:.3g} GB, more than the limit of {MAX_BUFFER_BYTES / 1e9:g} GB",
        )
