"""Applies an equipment file's `limits`, which may narrow the policy's limits but never widen them."""

from typing import TypeVar

from ...plant.equipment import EquipmentFile, SiteLimit
from ...plant.errors import format_unknown_name
from ...plant.parsing.field_types import Span
from ...plant.scenario.goals import Limit
from ..control.signal_spec import ActuatorInfo, SignalSpec

SignalSpecT = TypeVar("SignalSpecT", bound=SignalSpec)


def apply_site_limits(signal_spec: SignalSpecT, equipment_file: EquipmentFile) -> SignalSpecT:
    limits, actuators = dict(signal_spec.limits), dict(signal_spec.actuators)
    for name, site_limits in equipment_file.limits.items():
        if name not in signal_spec.signals and name not in actuators:
            raise equipment_file.make_error(
                ("limits", name), format_unknown_name("signal", name, [*signal_spec.signals, *actuators])
            )
        keys = {"range", "max_rate"} if name in actuators else {"operate", "trip"}
        for key in sorted(site_limits.model_fields_set - keys):
            raise equipment_file.make_error(
                ("limits", name, key), f"does not apply to {name}; use {' or '.join(sorted(keys))}"
            )
        if name in actuators:
            actuators[name] = _apply_actuator_limits(equipment_file, name, actuators[name], site_limits)
        elif site_limits.model_fields_set:
            limits[name] = _apply_signal_limit(
                equipment_file, name, limits.get(name, Limit.model_construct()), site_limits
            )
    return signal_spec.model_copy(update={"limits": limits, "actuators": actuators})


def _resolve_span(
    equipment_file: EquipmentFile, name: str, key: str, site_span: Span | None, policy_span: Span | None
) -> Span | None:
    if site_span and policy_span and not policy_span[0] <= site_span[0] <= site_span[1] <= policy_span[1]:
        raise equipment_file.make_error(
            ("limits", name, key), f"may only tighten {list(policy_span)}, got {list(site_span)}"
        )
    return site_span or policy_span


def _apply_signal_limit(
    equipment_file: EquipmentFile, name: str, limit: Limit, site_limits: SiteLimit
) -> Limit:
    trip = _resolve_span(equipment_file, name, "trip", site_limits.trip, limit.trip)
    operate = _resolve_span(equipment_file, name, "operate", site_limits.operate, limit.operate)
    if operate and trip:
        operate = max(operate[0], trip[0]), min(operate[1], trip[1])
        if operate[0] >= operate[1]:
            raise equipment_file.make_error(
                ("limits", name), f"`operate` does not overlap `trip`, {list(trip)}"
            )
    return Limit(operate=operate, trip=trip)


def _apply_actuator_limits(
    equipment_file: EquipmentFile, name: str, actuator: ActuatorInfo, site_limits: SiteLimit
) -> ActuatorInfo:
    low, high = (
        _resolve_span(equipment_file, name, "range", site_limits.range, actuator.range) or actuator.range
    )
    if levels := tuple(level for level in actuator.levels if low <= level <= high):
        low, high = levels[0], levels[-1]
    if actuator.levels and len(levels) < 2:
        raise equipment_file.make_error(
            ("limits", name, "range"), f"must keep two of the levels {list(actuator.levels)}"
        )
    if actuator.levels and site_limits.max_rate:
        raise equipment_file.make_error(
            ("limits", name, "max_rate"), "does not apply to an actuator with `levels`"
        )
    if not isinstance(actuator.safe, str) and not low <= actuator.safe <= high:
        raise equipment_file.make_error(
            ("limits", name, "range"), f"must include the safe value, {actuator.safe:g}"
        )
    if site_limits.max_rate and actuator.max_rate and site_limits.max_rate > actuator.max_rate:
        raise equipment_file.make_error(
            ("limits", name, "max_rate"),
            f"may only lower {actuator.max_rate:g}, got {site_limits.max_rate:g}",
        )
    update = {"range": (low, high), "levels": levels, "max_rate": site_limits.max_rate or actuator.max_rate}
    return actuator.model_copy(update=update)
