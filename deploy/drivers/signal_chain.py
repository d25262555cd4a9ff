"""Checks of an installation's whole signal chain against the policy, made before anything is written."""

import math
from collections.abc import Mapping

from ...plant.equipment import EquipmentFile
from ...plant.errors import KeyPath
from ...plant.parsing.field_types import Span, compute_width
from ...plant.scenario.observability import ObservableSpans, contains_span, format_span
from ...plant.scenario.signals import has_plausible_turn
from ...plant.scenario.validation import format_setpoint_name
from ...plant.tags import Tag
from ..control.signal_spec import SignalSpec

SATURATION_MARGIN = 1e-8  # Of the sensor's range.


def check_installed_limits(file: EquipmentFile, signal_spec: SignalSpec) -> None:
    """Every limit is observable through its sensor, and every setpoint is inside the limits.

    `signal_spec` has the equipment file's limits applied. A stored policy file may predate the same checks of
    its scenario, so its own limits are checked too.
    """
    for name, sensor in signal_spec.sensors.items():
        if sensor.turn and not has_plausible_turn(sensor.range, sensor.turn):
            raise file.make_error(
                ("sensors", name),
                f"the policy wraps {name} every {sensor.turn:g}, but its range is "
                f"{format_span(sensor.range)}; give the sensor its `unit` in the scenario and train again",
            )
    spans = _make_observable_spans(signal_spec, {})
    for name, limit in signal_spec.limits.items():
        if hidden := spans.find_unobservable_limit(name, limit):
            key, reason = hidden
            raise file.make_error(("limits", name, key), f"{reason}; give a `{key}` that it can show")
    for name, setpoint in signal_spec.setpoints.items():
        source = file.setpoints.get(name)
        if isinstance(source, float):
            _check_constant_setpoint(file, signal_spec, name, source)
        elif compute_width(signal_spec.get_setpoint_span(name)) < 0 or (
            not compute_width(setpoint.range) and not _is_allowed(signal_spec, name, setpoint.range[0])
        ):
            trained = format_span(setpoint.range)
            raise file.make_error(("limits", name), f"excludes every setpoint that was trained, {trained}")


def check_sensor_spans(file: EquipmentFile, signal_spec: SignalSpec, tag_spans: Mapping[str, Span]) -> None:
    """Every limit and setpoint is observable through the sensors' tags. `tag_spans` is in sensor units."""
    spans = _make_observable_spans(signal_spec, tag_spans)
    for name, limit in signal_spec.limits.items():
        if hidden := spans.find_unobservable_limit(name, limit):
            path: KeyPath = ("sensors", name) if name in tag_spans else ("sensors",)
            raise file.make_error(path, f"{hidden[1]}; check `type`, `raw`, `scaled` and `unit`")
    for name in signal_spec.goals.keys() & tag_spans.keys():
        source, sensor = file.setpoints.get(name), signal_spec.sensors[name]
        targets = (source, source) if isinstance(source, float) else signal_spec.setpoints[name].range
        low, high = signal_spec.get_setpoint_span(name)
        targets = max(targets[0], low), min(targets[1], high)
        if not contains_span(tag_spans[name], targets, sensor.turn):
            raise file.make_error(
                ("sensors", name),
                f"spans {format_span(tag_spans[name])}, so it could never show its setpoints "
                f"{format_span(targets)}; check `type`, `raw`, `scaled` and `unit`",
            )


def _make_observable_spans(signal_spec: SignalSpec, tag_spans: Mapping[str, Span]) -> ObservableSpans:
    spans = {format_setpoint_name(name): signal.range for name, signal in signal_spec.setpoints.items()}
    for name, sensor in signal_spec.sensors.items():
        low, high = tag_spans.get(name, (-math.inf, math.inf))
        # A limit must be passed, not just reached, so a tag that saturates on it hides it.
        margin = SATURATION_MARGIN * compute_width(sensor.range)
        spans[name] = (
            low + margin if low > sensor.range[0] + margin else sensor.range[0],
            high - margin if high < sensor.range[1] - margin else sensor.range[1],
        )
    derived = {name: signal.value for name, signal in signal_spec.derived.items()}
    return ObservableSpans(
        spans, derived, {name: signal.turn for name, signal in signal_spec.signals.items()}
    )


def _is_allowed(signal_spec: SignalSpec, name: str, value: float) -> bool:
    low, high = signal_spec.get_setpoint_span(name)
    return low <= value <= high


def _check_constant_setpoint(file: EquipmentFile, signal_spec: SignalSpec, name: str, value: float) -> None:
    path, limit = ("setpoints", name), signal_spec.limits.get(name)
    if not _is_allowed(signal_spec.model_copy(update={"limits": {}}), name, value):
        raise file.make_error(
            path, f"{value:g} is outside what was trained, {list(signal_spec.setpoints[name].range)}"
        )
    if limit and not _is_allowed(signal_spec, name, value):
        raise file.make_error(path, f"{value:g} is outside its limits, {list(limit.inner_range)}")
    goal = name.rpartition(".")[0]
    if name not in signal_spec.goals and value and not isinstance(file.setpoints.get(goal), Tag):
        raise file.make_error(
            path, f"must be 0, not {value:g}, as the setpoint of {goal} does not come from a tag"
        )
