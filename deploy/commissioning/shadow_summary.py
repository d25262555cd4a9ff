"""Summarizes a shadow run: signals, the policy's commands against the existing controller's, and timing."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from ...plant.parsing.field_types import compute_width
from ...plant.scenario.signals import RANGE_MARGIN_FRACTION
from ..control.signals import SignalCalculator
from ..recording.cycle_table import CycleTable, Float64Array, round_finite, round_for_json
from ..recording.reader import Recording
from ..runtime.cycle_timing import READ_FRACTION
from ..safety.manifest import Manifest
from ..safety.sensor_defaults import derive_sensor_settings
from ..safety.status_codes import LoopState
from .pulse_plan import MIN_RESPONSE_FRACTION
from .result_types import ShadowActuator, ShadowGoal, ShadowSensor, ShadowSummary, ShadowTiming

MAX_CYCLES = 50_000
MIN_CYCLES = 30
MAX_DIFFERENCE_FRACTION = 0.25  # A mean command difference above this fraction of the range is a concern.
CAVEAT = "The policy's commands never reached the plant, so a shadow run cannot show that it controls better."


def summarize_shadow(recording: Recording, manifest: Manifest) -> ShadowSummary | None:
    """Summarize the latest shadow cycles, at most MAX_CYCLES. Return None if there are none."""
    state_index, parts = recording.columns.index("state"), recording.parts
    if len(parts) > 1:  # The last file may be nearly empty; if so, read the previous one too.
        parts = parts[-1:] if parts[-1].stat().st_size > parts[-2].stat().st_size / 4 else parts[-2:]
    rows = deque(
        (row for row in recording.read_rows(parts) if row[state_index] == LoopState.SHADOW), MAX_CYCLES
    )
    if not rows:
        return None
    cycles = CycleTable(recording.columns, list(rows))
    summary: ShadowSummary = {
        "cycles": len(cycles),
        "seconds": round_finite(len(cycles) * manifest.period),
        "sensors": _summarize_sensors(manifest, cycles),
        "goals": _summarize_goals(manifest, cycles),
        "actuators": _summarize_actuators(manifest, cycles),
        "timing": _summarize_timing(cycles, manifest.period / recording.metadata["speed"]),
        "unwatched": _list_unwatched_sensors(manifest),
        "clear_share": _compute_true_fraction(cycles["alarm"] == 0),
        "concerns": [],
        "caveat": CAVEAT,
    }
    summary["concerns"] = _list_concerns(manifest, summary)
    return summary


def _list_unwatched_sensors(manifest: Manifest) -> list[str]:
    """List the sensors with no freeze detection: no `frozen` time, noise check or response check."""
    settings, unwatched = manifest.guard or derive_sensor_settings(manifest), []
    responses = [np.array(step.change) for step in manifest.step_responses.values() if step.change]
    for column, (name, sensor) in enumerate(manifest.sensors.items()):
        responds = any(
            abs(response[:, column]).max() > MIN_RESPONSE_FRACTION * compute_width(sensor.range)
            for response in responses
        )
        if not (sensor.frozen or name in settings.noisy_sensors or (settings.response_model and responds)):
            unwatched.append(name)
    return unwatched


def _compute_true_fraction(flags: NDArray[np.bool_]) -> float:
    return float(np.mean(flags)) if len(flags) else 0.0


def _compute_finite_mean(values: Float64Array) -> float | None:
    finite = values[np.isfinite(values)]
    return round_for_json(finite.mean()) if len(finite) else None


def _compute_fraction_inside(
    values: Float64Array, span: tuple[float, float] | None, margin: float = 0.0
) -> float | None:
    if span is None:
        return None
    return _compute_true_fraction(
        (values >= span[0] - margin * compute_width(span))
        & (values <= span[1] + margin * compute_width(span))
    )


def _summarize_sensors(manifest: Manifest, cycles: CycleTable) -> dict[str, ShadowSensor]:
    summaries: dict[str, ShadowSensor] = {}
    signals = cycles.compute_signals(manifest)
    for name, sensor in manifest.sensors.items():
        values, limit = cycles[f"measured.{name}"], manifest.limits.get(name)
        is_readable = np.isfinite(values)
        valid = values[is_readable]
        summaries[name] = {
            "unit": sensor.unit,
            "lowest": round_for_json(valid.min()) if len(valid) else None,
            "highest": round_for_json(valid.max()) if len(valid) else None,
            "readable_share": _compute_true_fraction(is_readable),
            "changing_share": _compute_true_fraction(np.diff(valid) != 0),
            "in_range_share": _compute_fraction_inside(valid, sensor.range, RANGE_MARGIN_FRACTION),
            "in_envelope_share": _compute_fraction_inside(valid, manifest.envelope.get(name)),
            "in_operate_share": _compute_fraction_inside(
                signals[name][is_readable], limit.operate if limit else None
            ),
        }
    return summaries


@np.errstate(all="ignore")
def _summarize_goals(manifest: Manifest, cycles: CycleTable) -> dict[str, ShadowGoal]:
    """Return the existing controller's mean absolute error for each goal."""
    signals = SignalCalculator(manifest)
    values = np.column_stack(list(cycles.compute_signals(manifest).values()))
    errors = signals.compute_errors(signals.compute_goal_values(values), cycles.get_group("setpoint"))
    return {
        name: {
            "unit": manifest.setpoints[name].unit,
            "mean_error": _compute_finite_mean(abs(error)),
            "tolerance": goal.tolerance,
        }
        for (name, goal), error in zip(manifest.goals.items(), errors.T, strict=True)
    }


def _summarize_actuators(manifest: Manifest, cycles: CycleTable) -> dict[str, ShadowActuator]:
    summaries: dict[str, ShadowActuator] = {}
    for name, actuator in manifest.actuators.items():
        readback, requested = cycles[f"readback.{name}"], cycles[f"requested.{name}"]
        requested = np.where(np.isfinite(readback), requested, np.nan)
        # The existing controller's command for a sample appears in the next sample's readback.
        difference = abs(requested[:-1] - readback[1:])
        summaries[name] = {
            "unit": actuator.unit,
            "present_mean": _compute_finite_mean(readback),
            "policy_mean": _compute_finite_mean(requested),
            "present_move": _compute_finite_mean(abs(np.diff(readback))),
            "policy_move": _compute_finite_mean(abs(np.diff(requested))),
            "mean_difference": _compute_finite_mean(difference),
            "largest_difference": round_for_json(np.fmax.reduce(difference, initial=np.nan)),
        }
    return summaries


def _summarize_timing(cycles: CycleTable, period_s: float) -> ShadowTiming:
    """Times are wall-clock seconds."""
    return {
        "period_s": period_s,
        "median_s": round_finite(np.median(cycles.cycle_durations_s)),
        "p99_s": round_finite(np.quantile(cycles.cycle_durations_s, 0.99)),
        "longest_s": round_finite(cycles.cycle_durations_s.max()),
        "read_p99_s": round_finite(np.quantile(cycles["read_s"], 0.99)),
        "latest_wake_s": round_finite(cycles["wake_late_s"].max()),
        "skipped": int(cycles["skipped"].sum()),
        "unanswered": int((cycles["replied"] == 0).sum()),
        "policy_late_or_failed": int((cycles["policy_outcome"] != 0).sum()),
    }


def _list_concerns(manifest: Manifest, summary: ShadowSummary) -> list[str]:
    concerns, timing, has_enough_cycles = [], summary["timing"], summary["cycles"] >= MIN_CYCLES
    if not has_enough_cycles:
        concerns.append(f"{summary['cycles']} cycles are too few to judge by; watch at least {MIN_CYCLES}")
    for name, sensor in summary["sensors"].items():
        valid_fractions: dict[str, float | None] = {"unreadable": sensor["readable_share"]}
        if sensor["readable_share"]:
            valid_fractions |= {
                "outside its range": sensor["in_range_share"],
                "outside what the policy saw in training": sensor["in_envelope_share"],
                "outside its operate limits": sensor["in_operate_share"],
            }
        concerns += [
            f"{name} was {fault} on {_format_percent(1 - fraction)} of the cycles"
            for fault, fraction in valid_fractions.items()
            if fraction is not None and fraction < 1
        ]
        if has_enough_cycles and sensor["readable_share"] and not sensor["changing_share"]:
            concerns.append(f"{name} never changed: make sure that it is live")
    for name, actuator in summary["actuators"].items():
        if actuator["present_mean"] is None:
            concerns += [f"the readback of {name} was unreadable"] * has_enough_cycles
        elif (actuator["mean_difference"] or 0) > MAX_DIFFERENCE_FRACTION * compute_width(
            manifest.actuators[name].range
        ):
            concerns.append(f"the policy and the present controller were far apart on {name}")
    fault_counts = {
        "were skipped": timing["skipped"],
        "had no reply": timing["unanswered"],
        "had no timely policy": timing["policy_late_or_failed"],
    }
    concerns += [f"{count} cycles {fault}" for fault, count in fault_counts.items() if count]
    if timing["read_p99_s"] > READ_FRACTION * timing["period_s"] / 2:
        concerns.append("reads take over half of the time that the period allows them")
    if summary["clear_share"] < 1:
        concerns.append(
            f"the guard raised an alarm on {_format_percent(1 - summary['clear_share'])} of the cycles"
        )
    return concerns


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"
