"""The data of the trend charts. `hmi/trends.js` draws them, on the live page and in a replay."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

import numpy as np

from ..control.signal_spec import SignalSpec
from ..safety.status_codes import LoopState
from .cycle_table import CycleTable, Float64Array, round_for_json


class TrendLine(TypedDict):
    label: str
    style: str  # A class in page.css.
    values: list[float | None]  # One per cycle; None leaves a gap.


class TrendLimit(TypedDict):
    label: str
    value: float


class TrendChart(TypedDict):
    name: str
    unit: str
    lines: list[TrendLine]
    limits: list[TrendLimit]
    min_span: float  # Of the value axis, so that noise is not magnified to look like a disturbance.


class Trends(TypedDict):
    time: list[float | None]  # Plant seconds.
    states: list[str]
    charts: list[TrendChart]


def build_trends(
    signal_spec: SignalSpec, cycles: CycleTable, origin_s: float, other_commands: Float64Array | None = None
) -> Trends:
    """Times are relative to `origin_s`. `other_commands` is another policy's, as [cycles, actuators]."""
    charts = []
    for name, values in cycles.compute_signals(signal_spec).items():
        lines = [_build_line("measured", "main", values)]
        if name in signal_spec.setpoints:
            lines.append(_build_line("setpoint", "reference", read := cycles[f"setpoint.{name}"]))
            # Format 1 lacks the column.
            in_use = cycles[column] if (column := f"setpoint_in_use.{name}") in cycles.columns else read
            if not np.array_equal(in_use, read, equal_nan=True):
                lines.append(_build_line("setpoint in use", "held", in_use))
        limit = signal_spec.limits.get(name)
        spans = {"operate": limit.operate, "trip": limit.trip} if limit else {}
        min_span = 10 * signal_spec.goals[name].tolerance if name in signal_spec.goals else 0
        charts.append(_build_chart(name, signal_spec.signals[name].unit, lines, spans, min_span))
    for index, (name, actuator) in enumerate(signal_spec.actuators.items()):
        # With no reply, `applied` repeats the last known value.
        applied = np.where(cycles["replied"] == 1, cycles[f"applied.{name}"], np.nan)
        lines = [
            _build_line("applied", "main", applied),
            _build_line("requested", "reference", cycles[f"requested.{name}"]),
        ]
        if other_commands is not None:
            other_command = np.where(cycles["state"] == LoopState.TRIPPED, np.nan, other_commands[:, index])
            lines.append(_build_line("other policy", "other", other_command))
        low, high = actuator.range
        charts.append(_build_chart(name, actuator.unit, lines, {"range": actuator.range}, (high - low) / 20))
    return {
        "time": _round_values(cycles["elapsed_s"] - origin_s),
        "states": [LoopState(int(state)).name.lower() for state in cycles["state"]],
        "charts": charts,
    }


def _build_chart(
    name: str, unit: str, lines: list[TrendLine], spans: Mapping[str, Sequence[float] | None], min_span: float
) -> TrendChart:
    limits: list[TrendLimit] = [
        {"label": label, "value": end} for label, span in spans.items() for end in span or ()
    ]
    return {"name": name, "unit": unit, "lines": lines, "limits": limits, "min_span": min_span}


def _build_line(label: str, style: str, values: Float64Array) -> TrendLine:
    return {"label": label, "style": style, "values": _round_values(values)}


def _round_values(values: Iterable[float]) -> list[float | None]:
    return list(map(round_for_json, values))
