"""The command `adapt`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .command import Command, CommandResult
from .learning import add_set_argument, parse_changes
from .progress import show_progress
from .verdict import format_verdict

if TYPE_CHECKING:
    from ..api.report_types import RefitRecord, RejectedAdaptation


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="RUN", type=Path, help="the running policy's run directory; it is only read"
    )
    parser.add_argument(
        "recordings", metavar="RECORDING", nargs="+", help="a recording, a directory of them, or a CSV file"
    )
    parser.add_argument("--out", metavar="RUN2", type=Path, required=True, help="the new run directory")
    parser.add_argument("--resume", action="store_true", help="continue an interrupted RUN2")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing RUN2")
    parser.add_argument("--device", default="cpu", help="where the networks learn: cpu (the default) or cuda")
    add_set_argument(parser)


def _run_adapt(options: Namespace) -> CommandResult:
    from ..api import adapt

    keywords = {key: getattr(options, key) for key in ("device", "resume", "overwrite")}
    with show_progress() as progress:
        report = adapt(
            options.run,
            options.recordings,
            options.out,
            **keywords,
            changes=parse_changes(options),
            progress=progress,
        )
    if "file" not in report:
        return CommandResult(report, "\n".join(_format_rejection(report)), False)
    adaptation = report["adaptation"]
    assert adaptation
    lines = [*_format_differences(adaptation), *_format_notes(adaptation), adaptation["start"], ""]
    lines.append(format_verdict(report, options.out))
    lines.append(f"To go back: {options.run} is unchanged.")
    return CommandResult(report, "\n".join(lines), report["accepted"] and not report["rehearsal"]["tripped"])


def _format_rejection(rejection: RejectedAdaptation) -> Iterator[str]:
    yield from (f"NOT ADAPTED: {reason}." for reason in rejection["reasons"])
    if rejection["adaptation"]["mistakes"]:
        yield "Correct the wiring or the equipment file, check it with `bumpless wiring`, and record again."
    yield from _format_notes(rejection["adaptation"])
    yield "Nothing was written."


def _format_notes(adaptation: RefitRecord) -> list[str]:
    return [f"note: {note}" for note in adaptation["notes"]]


def _format_differences(adaptation: RefitRecord) -> Iterator[str]:
    yield "On the equipment:"
    yield from (f"  - {difference['text']}" for difference in adaptation["differences"])
    outside = {
        name: parameter for name, parameter in adaptation["parameters"].items() if parameter["outside"]
    }
    for name, parameter in outside.items():
        low, high = parameter["trained"]
        trained = f"{low:.3g}" if low == high else f"{low:.3g} to {high:.3g}"
        unit = f" {parameter['unit']}".rstrip()
        yield f"  - {name} is {parameter['value']:.3g}{unit}, where training had {trained}{unit}"
    if not outside and adaptation["explained"]:
        yield "  - every value is within what the policy was trained for"


ADAPT = Command(
    "adapt",
    "Tune a deployed policy from what the equipment did",
    _add_arguments,
    _run_adapt,
    "; the same command with --resume continues it",
)
