"""Plots of the data in `report.json`: learning curves, robustness and fault injection."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...deploy.control.signal_spec import SignalSpec
from ...plant import report_types
from ...plant.report_types import CONTROLLER_ROLES, FailureMode, FaultSummary, Report, RobustnessReport
from .chart import WHOLE_AXIS, Chart, Figure, Marker, format_axis_label
from .report_data import compute_saving

MAX_PARAMETER_COUNT = 8
_MAX_COST_RATIO = 3.5  # Of the nominal cost. Above it a loop is unstable, and the chart clips its curve.
_FAILURE_MARKERS = {FailureMode.HUNTS: ("operate", Marker.RING), FailureMode.TRIPS: ("trip", Marker.CROSS)}


def plot_learning(report: Report) -> Figure:
    charts = []
    for phase in [*report["stages"], *filter(None, [report["polish"]])]:
        chart = Chart("steps (millions)", "cost saved (%)", f"{phase['name']} ({phase['simulator']})")
        steps = [step_count / 1e6 for step_count, _ in phase["curve"]]
        savings = [100 * compute_saving(cost, phase["baseline_cost"]) for _, cost in phase["curve"]]
        chart.add_line(WHOLE_AXIS, 0, "baseline")
        for marker in (None, Marker.DOT):
            chart.add_line(steps, savings, "policy", marker)
        charts.append(chart)
    lows, highs = zip(*(chart.compute_range(1) for chart in charts), strict=True)
    charts = [replace(chart, y_range=(min(lows), max(highs))) for chart in charts]
    return Figure(charts, min(len(charts), 3), row_height_px=230)


def plot_margins(robustness: RobustnessReport, names: Mapping[str, str]) -> Figure:
    gain = Chart("gain of every actuator (times the declared)", "cost per step", "Extra gain")
    delay = Chart("delay added to every actuator (s)", "cost per step", "Extra delay")
    gain.legend = {role: names[role] for role in CONTROLLER_ROLES}
    nominal_costs, scale = robustness["cost"].values(), _compute_cost_scale(robustness)
    for chart, sweep in ((gain, robustness["gain"]), (delay, robustness["delay"])):
        _add_cost_curves(chart, sweep)
        chart.y_range = min(nominal_costs) - 0.5 * scale, _compute_max_plotted_cost(robustness)
        for role, cost_limit in robustness["cost_limit"].items():
            chart.add_line(WHOLE_AXIS, cost_limit, f"{role} dotted")
        # The x axis ends one value after both controllers have failed.
        values = sweep["values"]
        last_failure = max(sweep[role]["fails_at"] or values[-1] for role in CONTROLLER_ROLES)
        if (end := values[min(values.index(last_failure) + 1, len(values) - 1)]) > values[0]:
            chart.x_range = values[0], end + 0.03 * (end - values[0])
    return Figure([gain, delay])


def plot_parameters(robustness: RobustnessReport) -> Figure:
    sweeps = list(robustness["parameters"].items())[:MAX_PARAMETER_COUNT]
    costs = [cost for _, sweep in sweeps for role in CONTROLLER_ROLES for cost in sweep[role]["cost"]]
    margin, charts = 0.1 * _compute_cost_scale(robustness), []
    y_range = min(costs) - margin, min(max(costs) + margin, _compute_max_plotted_cost(robustness))
    for name, sweep in sweeps:
        charts.append(Chart(format_axis_label(name, sweep["unit"]), "cost per step", y_range=y_range))
        charts[-1].add_area(sweep["range"], *WHOLE_AXIS, "range")
        _add_cost_curves(charts[-1], sweep)
    return Figure(charts, min(max(len(charts), 2), 4), 200)


def plot_fault_extremes(report: Report, faults: dict[str, FaultSummary], signal_spec: SignalSpec) -> Figure:
    rows = {"fault-free": report["controllers"]["policy"]["extremes"]}
    rows |= {name.replace("_", "-"): fault["extremes"] for name, fault in faults.items()}
    charts = []
    for name, limit in signal_spec.limits.items():
        x_label = format_axis_label(name, signal_spec.signals[name].unit)
        chart = Chart(x_label, y_range=(len(rows) - 0.4, -0.6), y_categories=list(rows))
        for row, extremes in enumerate(rows.values()):
            if name in extremes:
                chart.add_area(extremes[name], row - 0.25, row + 0.25, "baseline" if row else "policy")
        for span, style in ((limit.operate, "operate dashed thin"), (limit.trip, "trip thin")):
            for edge in span or ():
                chart.add_line(edge, WHOLE_AXIS, style)
        charts.append(chart)
    return Figure(charts, row_height_px=200)


def _compute_cost_scale(robustness: RobustnessReport) -> float:
    return max(map(abs, robustness["cost"].values())) or 1.0


def _compute_max_plotted_cost(robustness: RobustnessReport) -> float:
    return max(robustness["cost"].values()) + (_MAX_COST_RATIO - 1) * _compute_cost_scale(robustness)


def _add_cost_curves(chart: Chart, sweep: report_types.MarginSweep | report_types.ParameterSweep) -> None:
    for role in reversed(CONTROLLER_ROLES):
        values, cost = np.array(sweep["values"]), np.array(sweep[role]["cost"])
        for marker in (None, Marker.DOT):
            chart.add_line(values, cost, role, marker)
        for failure, (style, marker) in _FAILURE_MARKERS.items():
            has_failed = [fault == failure for fault in sweep[role]["fault"]]
            chart.add_line(values[has_failed], cost[has_failed], f"{style} thin", marker)
