"""Commands for commissioning: `wiring`, `control` and `replay`."""

import sys
from argparse import ArgumentParser, Namespace

from .command import Command, CommandResult
from .deployment import (
    add_equipment_argument,
    add_loop_arguments,
    add_speed_argument,
    add_state_argument,
    parse_fraction_argument,
    print_message,
)


def _add_wiring_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "policy", metavar="POLICY", help="a policy file or a run directory, for its model and limits"
    )
    add_equipment_argument(parser)
    parser.add_argument(
        "--nudge", action="store_true", help="move the actuators without asking for confirmation"
    )
    parser.add_argument(
        "--size",
        type=parse_fraction_argument,
        default=0.05,
        metavar="SHARE",
        help="of each actuator's range; 5%% unless given",
    )
    add_loop_arguments(parser)
    add_speed_argument(parser)
    add_state_argument(parser)


def _run_wiring(options: Namespace) -> CommandResult:
    from ..api.wiring_check import check_wiring

    def confirm_plan(plan: str) -> bool:
        print_message(plan)
        if options.nudge or not sys.stdin.isatty():
            return bool(options.nudge)
        print_message("Type yes to go ahead:")
        return sys.stdin.readline().strip().lower() == "yes"

    keywords = {key: getattr(options, key) for key in ("size", "reset", "speed", "record", "state_dir")}
    result = check_wiring(
        options.policy, options.equipment, go_ahead=confirm_plan, notify=print_message, **keywords
    )
    lines = [f"Refused: {reason}" for reason in result["refused"]]
    lines += [
        f"{gain['sensor']} responds to {gain['actuator']} with {gain['ratio']:.2f} ± {gain['error']:.2f} "
        "times the model's response."
        for gain in result["answers"]
    ]
    headings = {"unproven": "Not proven", "suspect": "SUSPECT"}
    lines += [f"{headings.get(fault['kind'], 'MISTAKE')}: {fault['text']}." for fault in result["mistakes"]]
    if result["ok"]:
        lines.append("The wiring agrees with the model.")
        if result["untested"]:
            lines.append(
                f"Checked only at rest, so check their signs by hand: {', '.join(result['untested'])}."
            )
    lines.append(f"Recording: {result['recording']}" if result["recording"] else "Nothing was written.")
    return CommandResult(result, "\n".join(lines), result["ok"])


def _add_control_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="COMMAND",
        help="status, link, engage, disengage, reset, authority 50%%, swap POLICY or swap previous",
    )
    add_equipment_argument(parser)
    parser.add_argument("--page-port", type=int, metavar="PORT", help="which loop, if there are several")
    add_state_argument(parser)


def _run_control(options: Namespace) -> CommandResult:
    from ..api.remote_control import control
    from ..deploy.hmi.status import format_status

    command = " ".join(options.words) or "status"
    result = control(options.equipment, command, page_port=options.page_port, state_dir=options.state_dir)
    message = result["message"] if result["ok"] else f"Not done: {result['message']}"
    lines = [message] if result["message"] else []
    if result["status"] and command != "link":
        lines += format_status(result["status"])
    return CommandResult(result, "\n".join(lines), result["ok"])


def _add_replay_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("recording", metavar="RECORDING", help="the directory that `deploy` named")
    parser.add_argument("--policy", metavar="POLICY", help="also show what this one would have commanded")
    parser.add_argument("--out", metavar="FILE.html", help="put the page here, not in the recording")


def _run_replay(options: Namespace) -> CommandResult:
    from ..api.recording_replay import replay
    from ..deploy.commissioning.replay_report import format_replay_summary

    result = replay(options.recording, policy=options.policy, out=options.out)
    return CommandResult(
        result, "\n".join([*format_replay_summary(result), f"Page: {result['page']}"]), result["ok"]
    )


WIRING = Command(
    "wiring",
    "Check the tags against the model, nudging each actuator if allowed.",
    _add_wiring_arguments,
    _run_wiring,
)
CONTROL = Command(
    "control", "Show or command a running `deploy --page`.", _add_control_arguments, _run_control
)
REPLAY = Command(
    "replay", "Decide a recording again, and draw its trips.", _add_replay_arguments, _run_replay
)
