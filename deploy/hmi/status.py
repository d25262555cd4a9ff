"""Builds and formats the status that the page, the terminal and the metrics show."""

from collections.abc import Sequence

import numpy as np

from ..control.signal_spec import SignalSpec
from ..recording.cycle_table import CycleTable, round_finite, round_for_json
from ..recording.metadata import RunMetadata
from ..runtime.alarms import describe_cleared_alarm
from ..runtime.cycle_log import LOCKED_OUT_MESSAGE
from ..safety.status_codes import LoopState, describe_code, split_code
from .status_types import LoopSnapshot, LoopStatus, SetpointStatus, SignalStatus

STATE_DESCRIPTIONS = {
    LoopState.SHADOW: "Watching only. Nothing is written.",
    LoopState.ARMING: "Asking the PLC for control.",
    LoopState.ACTIVE: "The policy is in control.",
    LoopState.HOLD: "Holding the last command.",
    LoopState.FALLBACK: "The classical controller is in control.",
    LoopState.TRIPPED: "Correct the cause, then reset.",
}


def build_status(
    metadata: RunMetadata, signal_spec: SignalSpec, cycles: CycleTable, snapshot: LoopSnapshot
) -> LoopStatus:
    """`cycles` holds the most recent rows, at least one, and `snapshot` was taken after the last."""
    last_cycle = cycles.select_rows(slice(-1, None))
    row = dict(zip(last_cycle.columns, last_cycle.rows[0].tolist(), strict=True))
    state, cause = LoopState(int(row["state"])), int(row["cause"])
    reason = describe_code(cause, metadata["names"])
    if snapshot["trip"]:  # An exception in the loop trips without recording a row.
        state, reason = LoopState.TRIPPED, snapshot["trip"]
    has_cleared = any(alarm["code"] == cause and not alarm["active"] for alarm in snapshot["alarms"])
    # A cause with no subject, such as a takeover, is a past event and cannot clear.
    if has_cleared and split_code(cause)[0].name_group and state == row["state"]:
        reason = describe_cleared_alarm(cause, metadata["names"])
    return {
        **snapshot,
        "state": state.name.lower(),
        "meaning": STATE_DESCRIPTIONS[state] + f" {LOCKED_OUT_MESSAGE}" * snapshot["locked_out"],
        "why": reason,
        "waiting": _describe_pending(snapshot, row["authority"]),
        "in_control": LoopState.ACTIVE <= state <= LoopState.FALLBACK,
        "wiring": metadata["wiring_check"],
        "elapsed_s": row["elapsed_s"],
        "cycle_time": row["time"],
        "authority": round_finite(row["authority"]),
        "signals": [
            _build_signal_status(signal_spec, name, values[0], row)
            for name, values in last_cycle.compute_signals(signal_spec).items()
        ],
        "setpoints": [
            {
                "name": name,
                "unit": setpoint.unit,
                "read": round_for_json(row[f"setpoint.{name}"]),
                "in_use": round_for_json(row[f"setpoint_in_use.{name}"]),
                "range": np.clip(setpoint.range, *signal_spec.get_setpoint_span(name)).tolist(),
            }
            for name, setpoint in signal_spec.setpoints.items()
        ],
        "actuators": [
            {
                "name": name,
                "unit": actuator.unit,
                "range": actuator.range,
                "applied": round_for_json(row[f"applied.{name}"]) if row["replied"] else None,
                "requested": round_for_json(row[f"requested.{name}"]),
            }
            for name, actuator in signal_spec.actuators.items()
        ],
        "timing": {
            "period_s": signal_spec.period / metadata["speed"],
            "median_s": round_finite(np.median(cycles.cycle_durations_s)),
            "longest_s": round_finite(cycles.cycle_durations_s.max()),
            "latest_wake_s": round_finite(cycles["wake_late_s"].max()),
            "speed": metadata["speed"],
        },
    }


def _describe_pending(snapshot: LoopSnapshot, authority: float) -> list[str]:
    requests = [
        f"swap to {snapshot['policy_asked']}" if name == "swap" else name for name in snapshot["pending"]
    ]
    if not np.isclose(snapshot["authority_asked"], authority):
        requests.append(f"reach {format_percent(snapshot['authority_asked'])} authority")
    return [f"Waiting to {request}." for request in requests]


def _build_signal_status(
    signal_spec: SignalSpec, name: str, value: float, row: dict[str, float]
) -> SignalStatus:
    limit = signal_spec.limits.get(name)
    operate, trip = (limit.operate, limit.trip) if limit else (None, None)
    return {
        "name": name,
        "unit": signal_spec.signals[name].unit,
        "value": round_for_json(value),
        "setpoint": round_for_json(row.get(f"setpoint.{name}", np.nan)),
        "operate": operate,
        "trip": trip,
        "to_operate": _compute_distance(value, operate),
        "to_trip": _compute_distance(value, trip),
    }


def _compute_distance(value: float, span: Sequence[float] | None) -> float | None:
    return round_for_json(min(value - span[0], span[1] - value)) if span else None


def format_status(status: LoopStatus) -> list[str]:
    reason, timing = f" Why: {status['why']}." if status["why"] else "", status["timing"]
    return [
        f"{status['state'].upper()}. {status['meaning']}{reason}",
        f"Policy {status['policy']}, authority {format_percent(status['authority'])}, "
        f"wiring {status['wiring']}.",
        *status["waiting"],
        *map(_format_signal, status["signals"]),
        *map(_format_setpoint, status["setpoints"]),
        *(
            f"  {actuator['name']} applied {format_quantity(actuator['applied'], actuator['unit'])}, "
            f"requested {format_quantity(actuator['requested'], actuator['unit'])}"
            for actuator in status["actuators"]
        ),
        f"A cycle takes {1e3 * timing['median_s']:.3g} ms of {1e3 * timing['period_s']:g} ms, "
        f"at most {1e3 * timing['longest_s']:.3g} ms recently; {status['skipped_cycles']} skipped.",
        *(
            f"{'ALARM' if alarm['active'] else 'Past alarm'}: {alarm['text']} ({alarm['cycles']} cycles)."
            for alarm in status["alarms"]
        ),
    ]


def _format_signal(signal: SignalStatus) -> str:
    distances = {"to operate limit": signal["to_operate"], "to trip limit": signal["to_trip"]}
    return f"  {signal['name']} {format_quantity(signal['value'], signal['unit'])}" + "".join(
        f", {label} {format_quantity(distance, signal['unit'])}"
        for label, distance in distances.items()
        if distance is not None
    )


def _format_setpoint(setpoint: SetpointStatus) -> str:
    unit, (low, high) = setpoint["unit"], setpoint["range"]
    in_use = "none" if setpoint["in_use"] is None else format_quantity(setpoint["in_use"], unit)
    return (
        f"  {setpoint['name']} setpoint in use {in_use}, read {format_quantity(setpoint['read'], unit)}, "
        f"allowed {low:.4g} to {format_quantity(high, unit)}"
    )


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.4g}%"


def format_quantity(value: float | None, unit: str) -> str:
    return "bad" if value is None else f"{value:.4g} {unit}".strip()
