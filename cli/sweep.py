"""The command `sweep`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from ..plant.errors import InputError
from .command import Command, CommandResult
from .deployment import print_message
from .learning import add_scenario_arguments, parse_changes

if TYPE_CHECKING:
    from ..api.result_types import SweepResult
    from ..plant.sweep_types import CandidateSummary, Settings


def _add_arguments(parser: ArgumentParser) -> None:
    add_scenario_arguments(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the sweep's directory")
    parser.add_argument(
        "--algorithms", nargs="+", default=[], metavar="NAME", help="as for `run --algorithm`"
    )
    parser.add_argument(
        "--try",
        action="append",
        default=[],
        dest="settings",
        metavar="KEY.PATH=VALUES",
        help="choices as A,B,C or a range as LOW..HIGH; may be repeated",
    )
    parser.add_argument("--seeds", type=int, default=3, help="runs of each candidate; 3 unless given")
    parser.add_argument("--trials", type=int, default=20, help="the most variants to try; 20 unless given")
    parser.add_argument("--workers", type=int, help="runs at a time; one a core unless given")
    parser.add_argument("--address", metavar="HOST:PORT", help="a Ray cluster, in place of this machine")
    parser.add_argument("--resume", action="store_true", help="keep the runs that are done")


def _parse_settings(options: Namespace) -> Settings:
    from ..plant.parsing.yaml_reader import read_yaml

    settings: Settings = {}
    for setting in options.settings:
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not key or not equals or key in settings:
            raise InputError(f"--try takes KEY.PATH=A,B,C or KEY.PATH=LOW..HIGH, once a key, not '{setting}'")
        values = read_yaml(f"[{text.replace('..', ', ')}]", f"--try {key}")[0]
        settings[key] = tuple(values) if ".." in text else values
    return settings


def _run_sweep(options: Namespace) -> CommandResult:
    from ..api.parameter_sweep import sweep

    keys = ("scenario", "out", "algorithms", "seeds", "trials", "workers", "address", "resume")
    keywords = {key: getattr(options, key) for key in keys}
    result = sweep(
        **keywords, settings=_parse_settings(options), changes=parse_changes(options), notify=print_message
    )
    lines = [f"{'':>3}  {'cost':<9} {'95% interval':<22} {'accepted':<9} {'p':<7} settings"]
    lines += [_format_candidate(row) for row in result["candidates"]]
    lines += [
        f"Failed: candidate {failure['candidate']} ({_format_settings(failure['settings'])}), "
        f"seed {failure['seed']}: {failure['error']}"
        for failure in result["failures"]
    ]
    return CommandResult(result, "\n".join([*lines, "", *_format_conclusion(result)]), result["ok"])


def _format_settings(settings: Settings) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items()) or "as written"


def _format_candidate(row: CandidateSummary) -> str:
    interval = "{:.4g} to {:.4g}".format(*row["interval"]) if row["interval"] else "-"
    p_value = "-" if row["p_value"] is None else f"{row['p_value']:.2g}"
    accepted = f"{row['accepted']} of {len(row['costs'])}"
    return (
        f"{row['candidate']:>3}  {row['cost']:<9.4g} {interval:<22} {accepted:<9} {p_value:<7} "
        f"{_format_settings(row['settings'])}"
    )


def _format_conclusion(result: SweepResult) -> list[str]:
    if not (winner := result["winner"]):
        return ["No run finished."]
    lines = [f"Best: {_format_settings(winner['settings'])}, seed {winner['seed']}."]
    if comparison := winner["against_as_written"]:
        best = result["candidates"][0]
        if best["significant"] and best["difference_interval"] and best["difference_interval"][1] < 0:
            lines.append("Over the seeds, these settings beat the scenario as written.")
        else:
            lines.append("Over the seeds, their lead may be luck; more --seeds would tell.")
        lines.append(
            f"On fresh episodes this run costs {winner['cost']['policy']:.4g}, and the best run as written "
            f"{comparison['cost']:.4g}: {'' if comparison['confirmed'] else 'not '}lower with 95% confidence."
        )
    verdict = "Accepted" if winner["accepted"] else "Not accepted"
    lines.append(f"{verdict} on {winner['episodes']} fresh episodes: {'; '.join(winner['reasons'])}.")
    if winner["accepted"] and not result["ok"]:
        lines.append("It was not accepted on the episodes that ranked it, so the sweep has no winner.")
    return [*lines, f"Run: {winner['run']}"]


SWEEP = Command(
    "sweep",
    "Compare seeds, algorithms and settings, here or on a cluster.",
    _add_arguments,
    _run_sweep,
    "; the same command with --resume keeps the runs that are done",
)
