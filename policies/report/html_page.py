"""Renders `report.html`: the data of `report.json` and its plots, on one self-contained page."""

import base64
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from ...deploy.control.signal_spec import SignalSpec
from ...deploy.safety.manifest import Manifest
from ...plant import report_text
from ...plant.parsing.field_types import format_seconds
from ...plant.report_types import LawSummary, Report
from ...plant.scenario.loader import apply_stage_overrides
from ...plant.scenario.root_model import Scenario
from ...plant.scenario.validation import format_setpoint_name
from ...sims.multibody.model_file import compile_model
from ...sims.stage import SimulationStage
from ..evaluation.acceptance import Judgement
from ..requirements import FRACTION_MEASURES
from . import animation, response_plots, study_plots
from .chart import Figure
from .report_data import compute_saving

_TIME_KEYS = ("integral_time", "derivative_time", "derivative_filter", "filter_time", "time")


def render_page(
    scenario: Scenario, stage: SimulationStage, manifest: Manifest, report: Report, judgement: Judgement
) -> str:
    names = report_text.get_controller_names(report)
    trials, robustness = judgement.trials, report["robustness"]
    figures = {
        "responses": response_plots.plot_responses(scenario, manifest, trials),
        "episodes": response_plots.plot_episodes(scenario, manifest, trials),
        "costs": response_plots.plot_costs(trials, names),
        "margins": study_plots.plot_margins(robustness, names),
    }
    if robustness["parameters"]:
        figures["parameters"] = study_plots.plot_parameters(robustness)
    if report["stages"]:
        figures["learning"] = study_plots.plot_learning(report)
    if report["drill"] and manifest.limits:
        figures["drill"] = study_plots.plot_fault_extremes(report, report["drill"]["faults"], manifest)
    return _load_template("report.html.jinja").render(
        report,
        headline=report_text.format_headline(report),
        cautions=report_text.list_cautions(report),
        rehearsal=report.get("rehearsal"),
        names=names,
        plots={name: render_figure(figure) for name, figure in figures.items()},
        animation=_animate_median_episode(scenario, stage, judgement) if scenario.plant.model else None,
        animation_width=animation.WIDTH,
        max_parameter_count=study_plots.MAX_PARAMETER_COUNT,
        fraction_measures=FRACTION_MEASURES,
        episode_s=scenario.episode_step_count * scenario.period,
        manifest=manifest,
        site_limits_text=report_text.format_site_limits(report["site_limits"]),
        held_out_fraction=scenario.series and scenario.series.held_out,
    )


def render_figure(figure: Figure) -> str:
    """An SVG data URL. As the source of an `img`, the figure cannot run scripts in the page."""
    svg = _load_template("figure.svg.jinja").render(figure._asdict())
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


@cache
def _load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(number=_format_number, percent=_format_percent, seconds=format_seconds)
    environment.filters.update(saving=compute_saving, remedy=report_text.format_remedy)
    environment.filters.update(settings=_list_settings)
    return environment.from_string((files(__package__) / name).read_text("utf-8"))


def _animate_median_episode(
    scenario: Scenario, stage: SimulationStage, judgement: Judgement
) -> animation.Animation:
    episode, _ = response_plots.select_episodes(judgement.policy)
    traces = {role: judgement.trials[role].traces for role in ("baseline", "policy")}
    states = {role: trace.columns["state"][:, episode].astype(float) for role, trace in traces.items()}
    model = compile_model(apply_stage_overrides(scenario, stage.declared))
    return animation.build_animation(model, states, traces["policy"].row_seconds)


def _list_settings(law: LawSummary, signal_spec: SignalSpec) -> Iterator[tuple[str, Any, str]]:
    """The label, value and unit of each command and gain of `law`."""
    actuators, setpoints = signal_spec.actuators, signal_spec.setpoints
    for name, command in law.get("commands", {}).items():
        yield name, command, actuators[name].unit
    units = {name: signal.unit for name, signal in (setpoints | signal_spec.signals).items()}
    units |= {format_setpoint_name(name): setpoint.unit for name, setpoint in setpoints.items()}
    for path, value in _flatten_tree(law.get("gains", {})):
        actuator = next((actuators[key] for key in path if key in actuators), None)
        goal = law["gains"][path[0]].get("goal") if path[0] in actuators else None
        unit = input_unit = next((units[key] for key in (*path[:0:-1], goal) if key in units), "")
        if path[-1] in _TIME_KEYS:
            unit = "s"
        elif law["type"] == "hysteresis":
            if not path[-1].endswith("_at"):
                unit = f"per {input_unit}" if input_unit and path[-1] in units else ""
        elif actuator and not path[-1].endswith("cap"):
            unit = f"{actuator.unit or 1} per {input_unit}" if input_unit else actuator.unit
        words = (key if key in units or key in actuators else key.replace("_", " ") for key in path)
        yield ": ".join(words), value, "" if isinstance(value, str) else unit


def _flatten_tree(tree: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten_tree(value, (*path, key))
        else:
            yield (*path, key), value


def _format_number(value: float | list[float] | str | None, unit: str = "", digits: int = 3) -> str:
    if isinstance(value, list):
        return ", ".join(_format_number(item, unit, digits) for item in value)
    if value is None or isinstance(value, str):
        return value or "none"
    text = np.format_float_positional(value, digits, fractional=False, trim="-")
    return f"{text if len(text) < 10 else f'{value:.{digits}g}'} {unit}".strip()


def _format_percent(fraction: float | None, sign: str = "") -> str:
    return "none" if fraction is None else f"{fraction:{sign}.1%}"
