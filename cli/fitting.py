"""The command `fit`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..plant.errors import InputError
from .command import Command, CommandResult
from .learning import add_scenario_arguments, parse_changes

if TYPE_CHECKING:
    from ..api.result_types import FitResult


def _add_arguments(parser: ArgumentParser) -> None:
    add_scenario_arguments(parser)
    parser.add_argument("logs", metavar="LOG", nargs="+", help="a CSV file, or a recording's directory")
    parser.add_argument(
        "--out", metavar="FITTED.yaml", help="write the fitted scenario, and a plot beside it"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace those two files")
    parser.add_argument(
        "--validate",
        action="extend",
        nargs="+",
        default=[],
        metavar="LOG",
        help="score on logs not fitted to",
    )
    parser.add_argument(
        "--validate-column",
        action="append",
        default=[],
        metavar="SIGNAL=COLUMN",
        help="where the validation logs keep a signal, if not where `log` says",
    )
    parser.add_argument(
        "--horizon", metavar="TIME", help="the longest free run, such as 2s (default: chosen)"
    )


def _run_fit(options: Namespace) -> CommandResult:
    from ..api import fit
    from ..plant.parsing.field_types import parse_seconds

    if malformed := [assignment for assignment in options.validate_column if "=" not in assignment]:
        raise InputError(f"--validate-column takes SIGNAL=COLUMN, not '{malformed[0]}'")
    try:
        horizon = parse_seconds(options.horizon) if options.horizon else None
    except ValueError as error:
        raise InputError(f"--horizon: {error}") from None
    if horizon is not None and horizon <= 0:
        raise InputError("--horizon must be above zero")
    result = fit(
        options.scenario,
        options.logs,
        options.out,
        validate=options.validate,
        validation_columns=dict(assignment.split("=", 1) for assignment in options.validate_column),
        horizon=horizon,
        overwrite=options.overwrite,
        changes=parse_changes(options),
    )
    return CommandResult(result, "\n".join(_format_fit(result)))


def _format_fit(result: FitResult) -> Iterator[str]:
    name_width = max(map(len, result["parameters"]))
    yield f"{'':<{name_width}}  {'value':>10}  {'std. error':>10}  vary"
    for name, parameter in result["parameters"].items():
        low, high = parameter["vary"]
        value, error = parameter["value"], parameter["standard_error"]
        yield f"{name:<{name_width}}  {value:>10.4g}  {error:>10.2g}  [{low:.4g}, {high:.4g}]"
    for title, log_set in (("Fitted to", result["fit"]), ("Validated on", result["validation"])):
        for log, scores in log_set["logs"].items() if log_set else ():
            yield f"\n{title} {log}"
            for name, rmse in scores["rmse"].items():
                score = "diverged" if rmse is None else f"RMSE {rmse:.3g} {result['units'][name]}".strip()
                yield f"  {name}: {score}; {scores['inside_band'][name]:.0%} within the `vary` ranges"
    yield ""
    yield from (f"note: {note}" for note in result["notes"])
    yield from (f"warning: {warning}" for warning in result["warnings"])
    if result["scenario"]:
        yield f"Wrote {result['scenario']} and {result['plot']}\nNext: bumpless check {result['scenario']}"
    else:
        yield "Nothing was written; --out FITTED.yaml keeps the result"


FIT = Command("fit", "Fit a scenario's parameters to logged data", _add_arguments, _run_fit)
