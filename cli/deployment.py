"""The commands `deploy`, `twin` and `plc`."""

from __future__ import annotations

import os
import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..plant.errors import InputError
from .command import Command, CommandResult

if TYPE_CHECKING:
    from ..api.result_types import DeployResult, ExcitationResult, RefusedExcitation, RefusedStart

_UNTESTED_WARNING = "The function block has not run on any vendor's PLC: review and test it there."


def _parse_duration(text: str) -> float:
    from ..plant.parsing.field_types import parse_seconds

    try:
        return parse_seconds(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def parse_fraction_argument(text: str) -> float:
    from ..plant.parsing.field_types import parse_fraction

    try:
        return parse_fraction(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def print_message(message: str) -> None:
    # Not `print`: a thread that stalls while it holds the stream's lock would hang the exit.
    with open(2, "w", closefd=False, errors="replace") as stream:
        stream.write(message + "\n")


def add_equipment_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--equipment", required=True, metavar="FILE", help="the installation's equipment file"
    )


def add_speed_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--speed", type=float, default=1.0, help="times real time, for a twin and its loop alike"
    )


def add_state_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--state-dir", metavar="DIR", help="where latches, certificates and logs are kept")


def add_loop_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--reset", action="store_true", help="clear a latched trip whose cause is gone")
    parser.add_argument("--record", metavar="DIR", help="put the recording here, not in the state directory")


def _add_runtime_arguments(parser: ArgumentParser) -> None:
    add_equipment_argument(parser)
    parser.add_argument(
        "--duration", type=_parse_duration, metavar="SECONDS", help="stop after so much plant time"
    )
    add_speed_argument(parser)
    add_state_argument(parser)


def _get_runtime_options(options: Namespace) -> dict[str, Any]:
    return {
        "duration": options.duration,
        "speed": options.speed,
        "state_dir": options.state_dir,
        "notify": print_message,
    }


def _add_deploy_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "policy", metavar="POLICY", help="a policy file or a run directory; for --excite, a scenario"
    )
    _add_runtime_arguments(parser)
    parser.add_argument(
        "--engage", action="store_true", help="ask for control; without it nothing is written"
    )
    add_loop_arguments(parser)
    parser.add_argument(
        "--authority",
        type=parse_fraction_argument,
        default=1.0,
        metavar="SHARE",
        help="from 0%%, the baseline alone, to 100%%",
    )
    parser.add_argument(
        "--device", default="cpu", help="where the policy runs: cpu (the default), cuda, tensorrt or openvino"
    )
    parser.add_argument("--page", action="store_true", help="serve the live page and metrics on loopback")
    parser.add_argument(
        "--page-port", type=int, default=0, metavar="PORT", help="on this port, not a free one"
    )
    test = parser.add_argument_group("a plant test for `fit`, with no policy")
    test.add_argument("--excite", choices=("steps", "prbs"), help="steps, or a pseudo-random sequence")
    test.add_argument(
        "--size",
        type=parse_fraction_argument,
        metavar="SHARE",
        help="the largest move; 10%% of each range unless given",
    )
    test.add_argument(
        "--hold", type=_parse_duration, metavar="SECONDS", help="the shortest time at one level"
    )


def _deploy_policy(options: Namespace) -> DeployResult | RefusedStart:
    from ..api.deployment import deploy

    if options.size is not None or options.hold is not None:
        raise InputError("--size and --hold go with --excite")
    keys = ("engage", "reset", "record", "authority", "device", "page", "page_port")
    keywords = {key: getattr(options, key) for key in keys}
    # Show the token only on a terminal, so that it never reaches a log.
    keywords |= {"commands": _open_stdin_lines(), "show_token": os.isatty(2)}
    return deploy(options.policy, options.equipment, **keywords, **_get_runtime_options(options))


def _run_excitation(options: Namespace) -> ExcitationResult | RefusedExcitation:
    from ..api.excitation import excite

    if options.page or options.page_port or options.authority != 1 or options.device != "cpu":
        raise InputError(
            "--page, --authority and --device are for a policy; --size sets how far --excite moves"
        )
    keys = ("engage", "reset", "record", "size", "hold")
    keywords = {key: value for key in keys if (value := getattr(options, key)) is not None}
    return excite(
        options.policy, options.equipment, options.excite, **keywords, **_get_runtime_options(options)
    )


def _run_deploy(options: Namespace) -> CommandResult:
    result = _run_excitation(options) if options.excite else _deploy_policy(options)
    lines = [f"Refused: {reason}" for reason in result["refused"]]
    if "states" in result and (result["cycles"] or not lines):
        lines += _format_run(result, options)
    return CommandResult(result, "\n".join(lines), result["ok"])


def _format_run(result: DeployResult | ExcitationResult, options: Namespace) -> list[str]:
    from ..deploy.runtime.cycle_log import SAFE_UNCONFIRMED_MESSAGE
    from .shadow import format_shadow_summary

    state_counts = ", ".join(f"{count} {state}" for state, count in result["states"].items() if count)
    lines = [f"{result['cycles']} cycles: {state_counts}."]
    lines += [f"Alarm on {count} of them: {alarm}." for alarm, count in result["alarms"].items()]
    if result["tripped"]:
        lines.append(f"Tripped: {result['cause']}. Correct the cause, then run again with --reset.")
        lines += [f"ALARM: {SAFE_UNCONFIRMED_MESSAGE}."] * result["safe_unconfirmed"]
    elif cut_short := result.get("cut_short"):
        lines.append(f"The test was cut short: {cut_short}.")
    elif result["states"]["shadow"] == result["cycles"] and not options.engage:
        engage_hint = "" if options.excite else ", or type engage,"
        lines.append(f"Nothing was written. Add --engage{engage_hint} to ask for control.")
    if "shadow" in result and result["shadow"] and not options.engage:
        lines += format_shadow_summary(result["shadow"])
    lost = f" ({result['unrecorded_cycles']} cycles were lost)" if result["unrecorded_cycles"] else ""
    lines.append(f"Recording: {result['recording']}{lost}")
    if options.excite and result["engaged"]:
        lines.append(f"Next: bumpless fit {options.policy} {result['recording']} --out fitted.yaml")
    return lines


def _add_twin_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "scenario", metavar="SCENARIO", help="a scenario file, a run directory or an example's name"
    )
    _add_runtime_arguments(parser)
    parser.add_argument("--seed", type=int, default=0, help="which plant is drawn")
    parser.add_argument(
        "--fault",
        action="append",
        default=[],
        help="such as 'bad level at 60 s for 20 s'; or type them while it runs",
    )
    parser.add_argument("--local", metavar="POLICY", help="its fallback plays the PLC's own controller")
    parser.add_argument("--serial", metavar="PORT", help="the twin's end of an RTU line")
    parser.add_argument("--log", metavar="FILE", help="add the twin's log to this file")


def _open_stdin_lines() -> Iterator[str]:
    def read_lines() -> Iterator[str]:
        # Unbuffered, so that a thread blocked here holds no lock at exit.
        with open(0, "rb", buffering=0, closefd=False) as stream:
            for line in stream:
                yield line.decode(errors="replace").strip()

    if sys.platform != "win32":
        # Otherwise reading the terminal stops a background job.
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    return read_lines()


def _run_twin(options: Namespace) -> CommandResult:
    from ..api.twin_server import twin

    keywords = {key: getattr(options, key) for key in ("seed", "local", "serial", "log")}
    result = twin(
        options.scenario,
        options.equipment,
        faults=options.fault,
        requests=_open_stdin_lines(),
        **keywords,
        **_get_runtime_options(options),
    )
    return CommandResult(
        result, f"Ran {result['seconds']:g} s and took {result['writes']} writes. Log: {result['log']}"
    )


def _add_plc_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="POLICY", help="a policy file, a run directory or a scenario")
    add_equipment_argument(parser)
    parser.add_argument(
        "--out", metavar="DIR", help="write the block and tags.csv here; else print the block"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files that differ")


def _run_plc(options: Namespace) -> CommandResult:
    from ..api.plc_program import plc

    result = plc(options.source, options.equipment, out=options.out, overwrite=options.overwrite)
    written = f"Wrote {' and '.join(result['files'])}.\n{_UNTESTED_WARNING}"
    return CommandResult(result, written if options.out else result["program"])


DEPLOY = Command(
    "deploy",
    "Run a policy in the guarded loop; read-only until --engage.",
    _add_deploy_arguments,
    _run_deploy,
)
TWIN = Command(
    "twin", "Serve the simulated plant as a soft PLC, to rehearse against.", _add_twin_arguments, _run_twin
)
PLC = Command("plc", "Write the PLC's half of the handshake, and its tag list.", _add_plc_arguments, _run_plc)
