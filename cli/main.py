"""The `bumpless` command."""

import argparse
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from ..plant.code_permission import allow_code
from ..plant.errors import InputError
from .adaptation import ADAPT
from .bench import BENCH
from .command import Command, CommandResult
from .commissioning import CONTROL, REPLAY, WIRING
from .deployment import DEPLOY, PLC, TWIN
from .fitting import FIT
from .learning import EVALUATE, EXPORT, RUN, TRAIN
from .scenario_setup import CHECK, NEW, SCHEMA
from .sweep import SWEEP

COMMANDS: tuple[Command, ...] = (RUN, NEW, CHECK, FIT, TRAIN, EXPORT, EVALUATE, DEPLOY, TWIN, PLC)
COMMANDS += (WIRING, CONTROL, REPLAY, ADAPT, BENCH, SWEEP, SCHEMA)


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit codes: 0 done, 1 not accepted or tripped, 2 bad input, 130 interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names and units can lie outside the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _build_parser().parse_args(arguments)
    try:
        with _redirect_stdout_to_stderr(), allow_code(options.allow_code):
            result: CommandResult = options.command.run(options)
    except (InputError, OSError, UnicodeEncodeError) as error:
        return _report_error(str(error), options.json, 2)
    except ModuleNotFoundError as error:
        return _report_error(
            f"this command needs {error.name}, which the full `bumpless` install has", options.json, 2
        )
    except KeyboardInterrupt:
        return _report_error(f"interrupted{options.command.interrupt_hint}", options.json, 130)
    text = json.dumps(result.data, indent=2, allow_nan=False) if options.json else result.text
    _print_text(text, sys.stdout)
    return 0 if result.ok else 1


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bumpless", description="One YAML file in, a guarded controller out."
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        subparser = commands.add_parser(command.name, help=command.summary, description=command.summary)
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print one JSON document and nothing else")
        subparser.add_argument(
            "--allow-code", action="store_true", help="let a scenario run its `plant.code`"
        )
        subparser.set_defaults(command=command)
    return parser


class _ShowVersion(argparse.Action):
    """Looks the version up lazily, because that is slower than all of `--help`."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import distributions

        for name in ("bumpless", "bumpless-edge"):
            for version in {distribution.version for distribution in distributions(name=name)}:
                print(name, version)
        parser.exit()


def _report_error(message: str, as_json: bool, exit_code: int) -> int:
    _print_text(f"error: {message}", sys.stderr)
    if as_json:
        _print_text(json.dumps({"error": message}), sys.stdout)
    return exit_code


def _print_text(text: str, stream: TextIO) -> None:
    """Ignore a closed pipe, as after `| head`, so that it does not change the exit code."""
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:
        with open(os.devnull, "w") as null_device:  # Python flushes the stream again at exit.
            os.dup2(null_device.fileno(), stream.fileno())


@contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Physics engines print from C, so the descriptor itself is redirected."""
    sys.stdout.flush()
    saved_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)
