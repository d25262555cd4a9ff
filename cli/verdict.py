"""Formats a run's report for the terminal, in the scenario's units."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ..plant.parsing.field_types import format_seconds
from ..plant.report_text import format_headline, format_site_limits, get_controller_names, list_cautions

if TYPE_CHECKING:
    from ..api.report_types import RunReport
    from ..api.result_types import TrainResult


def format_stages(report: TrainResult) -> list[str]:
    phases = [*report["stages"], *filter(None, [report["polish"]])]
    lines = [
        f"{phase['name']} ({phase['simulator']}): cost {phase['cost_before']:.4g} to {phase['cost']:.4g}, "
        f"baseline {phase['baseline_cost']:.4g}, in {phase['steps']:,} steps and {phase['seconds']:.0f} s"
        for phase in phases
    ]
    return lines + _format_stage_notes(report)


def format_verdict(report: RunReport, run: Path) -> str:
    rows = _build_comparison_rows(report)
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = [
        f"{report['name']}: {format_headline(report)}",
        *(f"  - {reason}" for reason in report["reasons"]),
        "",
    ]
    lines += [
        f"  {label:<{widths[0]}}  {policy:>{widths[1]}}  {baseline:>{widths[2]}}"
        for label, policy, baseline in rows
    ]
    lines += ["", *_format_stage_notes(report), *list_cautions(report)]
    if report["site_limits"]:
        lines.append(
            f"Judged under the limits of {report['equipment']}: {format_site_limits(report['site_limits'])}."
        )
    if "retuned" in report["cost"]:
        lines.append(f"Retuning alone, with no network, costs {report['cost']['retuned']:.4g}.")
    if rehearsal := report.get("rehearsal"):
        result = f"tripped: {rehearsal['cause']}" if rehearsal["tripped"] else "no trip"
        lines.append(
            f"Rehearsed {rehearsal['cycles']} cycles in the guarded loop on the simulated plant: {result}."
        )
    lines += [f"Policy: {run / report['file']['name']}", f"Report: {run / report['file']['page']}"]
    if not report["accepted"] and report["algorithm"] != "baseline":
        lines.append(
            f"The report gives the baseline's gains. To run it alone: bumpless export {run} --baseline-only"
        )
    return "\n".join(lines)


def _build_comparison_rows(report: RunReport) -> list[tuple[str, str, str]]:
    """Return (label, policy, baseline) rows, with the header first."""
    names, controllers = get_controller_names(report), report["controllers"]
    rows = [("", names["policy"], names["baseline"])]
    for name, policy_goal in controllers["policy"]["goals"].items():
        baseline_goal = controllers["baseline"]["goals"][name]
        for label, unit, policy, baseline in (
            ("mean error", policy_goal["unit"], policy_goal["mean_error"], baseline_goal["mean_error"]),
            ("settles (95%)", "s", policy_goal["settling_time"], baseline_goal["settling_time"]),
        ):
            if policy is not None and baseline is not None:
                rows.append((f"{name} {label}", f"{policy:.3g} {unit}", f"{baseline:.3g} {unit}"))
    gain, delay = report["robustness"]["gain"], report["robustness"]["delay"]
    policy_delay, baseline_delay = (format_seconds(delay[role]["stands"]) for role in ("policy", "baseline"))
    rows.append(("stands a gain of", f"x{gain['policy']['stands']:g}", f"x{gain['baseline']['stands']:g}"))
    return [*rows, ("stands a delay of", policy_delay, baseline_delay)]


def _format_stage_notes(report: TrainResult | RunReport) -> list[str]:
    return [f"Stage {stage['name']}: {stage['note']}." for stage in report["stages"] if stage["note"]]
