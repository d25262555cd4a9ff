"""Formats a shadow run's summary for the terminal."""

from functools import partial

from ..deploy.commissioning.result_types import ShadowActuator, ShadowSensor, ShadowSummary
from ..deploy.hmi.status import format_quantity


def format_shadow_summary(summary: ShadowSummary) -> list[str]:
    lines = [f"In shadow, over {summary['cycles']} cycles ({summary['seconds']:g} s):"]
    lines += [_format_sensor(name, sensor) for name, sensor in summary["sensors"].items()]
    for name, goal in summary["goals"].items():
        error = format_quantity(goal["mean_error"], goal["unit"])
        tolerance = format_quantity(goal["tolerance"], goal["unit"])
        lines.append(
            f"  {name}: the present controller's mean error is {error}; the tolerance is {tolerance}"
        )
    for name, actuator in summary["actuators"].items():
        lines += _format_actuator(name, actuator)
    timing = summary["timing"]
    lines.append(
        f"  a cycle, with no write: {1e3 * timing['median_s']:.3g} ms of {1e3 * timing['period_s']:g} ms; "
        f"99% under {1e3 * timing['p99_s']:.3g}, longest {1e3 * timing['longest_s']:.3g}"
    )
    lines += [f"Concern: {concern}." for concern in summary["concerns"]] or ["No concerns."]
    if unwatched := ", ".join(summary["unwatched"]):
        lines.append(f"A frozen reading would go unnoticed, as the scenario gives no `frozen`: {unwatched}.")
    return [*lines, summary["caveat"]]


def _format_sensor(name: str, sensor: ShadowSensor) -> str:
    fractions = {
        "readable": sensor["readable_share"],
        "changing": sensor["changing_share"],
        "in range": sensor["in_range_share"],
        "as in training": sensor["in_envelope_share"],
    }
    percentages = ", ".join(f"{label} {value:.0%}" for label, value in fractions.items() if value is not None)
    low, high = format_quantity(sensor["lowest"], ""), format_quantity(sensor["highest"], sensor["unit"])
    return f"  {name}: {low} to {high}; {percentages}"


def _format_actuator(name: str, actuator: ShadowActuator) -> list[str]:
    format_value = partial(format_quantity, unit=actuator["unit"])
    return [
        f"  {name}: the policy would have given {format_value(actuator['policy_mean'])} on average, and the "
        f"present controller gave {format_value(actuator['present_mean'])}",
        f"    apart by {format_value(actuator['mean_difference'])}, at most "
        f"{format_value(actuator['largest_difference'])}; they move {format_value(actuator['policy_move'])} "
        f"and {format_value(actuator['present_move'])} a period",
    ]
