"""The command `bench`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from .command import Command, CommandResult
from .deployment import print_message

if TYPE_CHECKING:
    from ..api.result_types import BenchResult, DeviceResult


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("policy", metavar="POLICY", help="a policy file or a run directory")
    parser.add_argument(
        "--device", action="append", default=[], help="only this one, which must be usable; may be repeated"
    )
    parser.add_argument(
        "--seconds", type=float, default=3.0, help="how long to time each device; 3 if not given"
    )


def _run_bench(options: Namespace) -> CommandResult:
    from ..api.benchmarking import bench

    result = bench(options.policy, devices=options.device, seconds=options.seconds, notify=print_message)
    lines = [f"Warning: {warning}." for warning in result["warnings"]]
    for device, timing in result["devices"].items():
        lines += _format_device(device, timing)
    lines += [f"{device}: not usable: {reason}" for device, reason in result["unusable"].items()]
    return CommandResult(result, "\n".join([*lines, "", *_format_recommendation(result)]), result["ok"])


def _format_device(device: str, timing: DeviceResult) -> list[str]:
    if timing["failures"]:
        return [f"{device}: FAILED: {'; '.join(timing['failures'])}"]
    single = timing["single"]
    median, p99, maximum = map(_format_duration, (single["median_s"], single["p99_s"], single["max_s"]))
    return [
        f"{device}: passes the test vectors",
        f"  one plant: {median} a step, {p99} at p99, {maximum} at worst, over {single['steps']} steps",
        *(
            f"  {batch['batch']} at once: {_format_duration(batch['median_s'])}, "
            f"{batch['steps_per_second']:,.0f} steps/s"
            for batch in timing["batches"]
        ),
    ]


def _format_recommendation(result: BenchResult) -> list[str]:
    device = result["use"]
    deadline = f"the {_format_duration(result['deadline_s'])} that the loop allows a step"
    if not result["use_for_batches"]:
        return ["Do not deploy it: no device gives the commands that the file says it must."]
    if device is None:
        lines = [
            f"No device stays within {deadline}. It needs a longer period, or a quieter or faster machine."
        ]
    elif "cpu" not in result["devices"]:
        lines = [f"{device} stays within {deadline}. Without --device, this compares it with the CPU."]
    elif device == "cpu":
        lines = [f"Use the CPU, which is the default. It stays within {deadline}."]
    else:
        lines = [f"Deploy with --device {device}. It stays within {deadline}."]
    if len(result["devices"]) > 1:
        lines.append(f"For thousands of plants at once, {result['use_for_batches']} is the fastest.")
    if result["paced_at_s"] < result["period_s"]:
        lines.append(
            f"Steps were {_format_duration(result['paced_at_s'])} apart, not the period's "
            f"{_format_duration(result['period_s'])}; more --seconds spaces them further."
        )
    return lines


def _format_duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "us")
    return f"{seconds * scale:.3g} {unit}"


BENCH = Command(
    "bench", "Check and time a policy on each of this machine's devices.", _add_arguments, _run_bench
)
