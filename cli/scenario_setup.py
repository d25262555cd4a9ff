"""The commands `new`, `schema` and `check`."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from ..plant.errors import InputError
from .command import Command, CommandResult
from .learning import add_scenario_arguments, parse_changes

_BARS, _ASCII_BARS, _SPARKLINE_WIDTH = "▁▂▃▄▅▆▇█", "_.:-=+*#", 32


def _add_new_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", nargs="?", help="leave it out to list the examples")
    parser.add_argument("--from", dest="example", metavar="EXAMPLE", help="the example to start from")
    parser.add_argument("--model", metavar="FILE", help="or your own URDF, MJCF or FMU to start from")


def _run_new(options: Namespace) -> CommandResult:
    from ..api.scenario_setup import list_examples, write_project

    examples = list_examples()
    if not options.directory and (options.model or options.example):
        raise InputError("name the directory to write into: bumpless new DIR ...")
    if not options.directory:
        rows = [f"{name:<{max(map(len, examples))}}  {description}" for name, description in examples.items()]
        return CommandResult(
            {"examples": examples}, "\n".join([*rows, "", "Start from one: bumpless new DIR --from EXAMPLE"])
        )
    if bool(options.example) == bool(options.model):
        raise InputError(
            f"say what to start from with --from or --model; the examples are {', '.join(examples)}"
        )
    paths, warnings = write_project(Path(options.directory), options.example, options.model)
    written = list(map(str, paths))
    lines = [f"Wrote {', '.join(written)}", *(f"warning: {warning}" for warning in warnings)]
    lines.append(f"Next: edit it, then bumpless check {written[0]}")
    return CommandResult({"files": written, "warnings": warnings}, "\n".join(lines))


def _add_schema_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", choices=("scenario", "equipment"))


def _run_schema(options: Namespace) -> CommandResult:
    from ..api import schema

    json_schema = schema(options.file)
    return CommandResult(json_schema, json.dumps(json_schema, indent=1))


def _render_sparkline(values: Sequence[float]) -> str:
    low, high = min(*values, 0), max(*values, 0)
    samples = [values[index * len(values) // _SPARKLINE_WIDTH] for index in range(_SPARKLINE_WIDTH)]
    bars = _BARS if _BARS.encode(sys.stdout.encoding or "utf-8", "ignore") else _ASCII_BARS
    return "".join(bars[round((value - low) / (high - low or 1) * (len(bars) - 1))] for value in samples)


def _run_check(options: Namespace) -> CommandResult:
    from ..api import check
    from ..plant.parsing.field_types import format_seconds
    from ..sims.model_diagnostics import count_rise_periods

    result = check(options.scenario, changes=parse_changes(options))
    stages = [
        f"{stage['name']} ({stage['simulator']}, step {format_seconds(stage['step'])})"
        for stage in result["stages"]
    ]
    lines, units = [f"{result['name']} is valid. Stages: {', '.join(stages)}."], result["units"]
    if result["runtime"]["python_loop"]:
        lines.append(
            f"Runtime: the Python loop of `bumpless deploy` can keep {format_seconds(result['period'])} "
            "if the equipment answers in time, which it measures before it engages."
        )
    for actuator, response in result["step_responses"].items():
        lines.append(f"\nAfter a step of {response['size']:+.3g} {units[actuator]} in {actuator}:")
        for sensor, change in response["change"].items():
            peak = max(change, key=abs)
            rise = count_rise_periods(change)
            name = sensor.ljust(max(map(len, response["change"])))
            size = (
                f"up to {peak:+.3g} {units[sensor]}, 63% of it in {format_seconds(rise * result['period'])}"
            )
            lines.append(f"  {name}  {_render_sparkline(change)}  {size if peak else 'no change'}")
    lines += ["", *([f"warning: {warning}" for warning in result["warnings"]] or ["Nothing looks wrong."])]
    return CommandResult(result, "\n".join(lines))


NEW = Command("new", "Start a scenario from an example or a model", _add_new_arguments, _run_new)
SCHEMA = Command("schema", "Print a file's JSON Schema, for editors", _add_schema_arguments, _run_schema)
CHECK = Command(
    "check", "Validate a scenario and show its step responses", add_scenario_arguments, _run_check
)
