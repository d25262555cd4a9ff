"""Lays out the report's charts for `figure.svg.jinja`, which defines the `style` classes.

A plotting library needs more than a second of CPU time for these few shapes, on every run.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from math import ceil, floor, log10
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ...plant.parsing.field_types import Span
from ...sims.simulator import Doubles


class Marker(StrEnum):
    """SVG path data, relative to a point."""

    DOT = "m-1 0a1 1 0 0 0 2 0a1 1 0 0 0-2 0"
    RING = "m-5 0a5 5 0 0 0 10 0a5 5 0 0 0-10 0"
    CROSS = "m-5-5l10 10m0-10l-10 10"


@dataclass
class Chart:
    """An axis with no range is scaled to its finite values. An infinite value is drawn at the axis' end."""

    x_label: str
    y_label: str = ""
    title: str = ""
    x_range: Span | None = None
    y_range: Span | None = None
    y_categories: Sequence[str] = ()  # Tick labels for y = 0, 1, 2...
    legend: dict[str, str] = field(default_factory=dict)  # Labels by style.
    shapes: list[tuple[Doubles, str, Marker | None]] = field(default_factory=list)  # Points are [2, count].

    def add_line(self, x: ArrayLike, y: ArrayLike, style: str, marker: Marker | None = None) -> None:
        """With a `marker`, the points are not connected."""
        points = np.array(np.broadcast_arrays(x, y), dtype=float)
        self.shapes.append((points[:, ~np.isnan(points).any(axis=0)], style, marker))

    def add_area(self, x: ArrayLike, low: ArrayLike, high: ArrayLike, style: str) -> None:
        x, low, high = np.broadcast_arrays(x, low, high)
        self.add_line(np.append(x, x[::-1]), np.append(low, high[::-1]), f"area {style}")

    def compute_range(self, axis: int) -> Span:
        """`axis` is 0 for x and 1 for y."""
        if fixed_range := (self.x_range, self.y_range)[axis]:
            return fixed_range
        values = np.concatenate([points[axis] for points, _, _ in self.shapes] or [[]])
        values = values[np.isfinite(values)]
        low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
        margin = 0.05 * (high - low if high - low > 1e-6 * abs(high) else abs(high) or 1.0)
        return low - margin, high + margin

    def list_ticks(self, axis: int, length_px: float) -> list[tuple[float, str]]:
        """Offsets from the axis' origin in pixels, with labels."""
        low, high = self.compute_range(axis)
        if axis and self.y_categories:
            labels = dict[float, str](enumerate(self.y_categories))
        else:
            min_step = (high - low) / min(5, length_px / (24 if axis else 48))
            decade = 10.0 ** floor(log10(min_step))
            step = next(factor * decade for factor in (1, 2, 2.5, 5, 10, 20) if factor * decade >= min_step)
            indices = range(ceil(low / step - 1e-9), floor(high / step + 1e-9) + 1)
            labels = {index * step: f"{index * step:.7g}" for index in indices}
        return [(round((value - low) / (high - low) * length_px, 1), text) for value, text in labels.items()]

    def list_paths(self, width_px: float, height_px: float) -> list[tuple[str, str]]:
        """The style and SVG path data of each shape, in pixels from the lower left corner with y upwards."""
        low, high = np.array([self.compute_range(0), self.compute_range(1)]).T
        paths = []
        for points, style, marker in self.shapes:
            fractions = np.nan_to_num((points.T - low) / (high - low), posinf=1, neginf=0).clip(-1e3, 1e3)
            pixels = (fractions * [width_px, height_px]).tolist()
            pairs = [f"{x:.1f} {y:.1f}{marker or ''}" for x, y in pixels]
            paths.append((style, "M" + ("M" if marker else " ").join(pairs) if pairs else ""))
        return paths


class Figure(NamedTuple):
    charts: list[Chart]  # In row-major order.
    column_count: int = 2
    row_height_px: int = 250


WHOLE_AXIS = (-np.inf, np.inf)


def build_staircase(edges: Doubles, values: Doubles) -> tuple[Doubles, Doubles]:
    """The x and y of a line that is at `values[i]` from `edges[i]` to `edges[i + 1]`."""
    return np.repeat(edges[: len(values) + 1], 2)[1:-1], np.repeat(values, 2)


def format_axis_label(name: str, unit: str) -> str:
    return f"{name} ({unit})" if unit else name
