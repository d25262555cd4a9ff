"""The commands `run`, `train`, `export` and `evaluate`."""

import atexit
import gc
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ..plant.errors import InputError
from .command import Command, CommandResult
from .progress import show_progress
from .verdict import format_stages, format_verdict

_RESUME_HINT = "; the same command with --resume continues from the last checkpoint"


def add_scenario_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("scenario", metavar="SCENARIO", help="a scenario file, or a shipped example's name")
    add_set_argument(parser)


def add_set_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY.PATH=VALUE",
        help="change one of the scenario's values",
    )


def parse_changes(options: Namespace) -> dict[str, Any]:
    from ..plant.parsing.yaml_reader import read_yaml

    changes = {}
    for setting in options.set:
        key, equals, text = setting.partition("=")
        if not key or not equals:
            raise InputError(f"--set takes KEY.PATH=VALUE, not '{setting}'")
        changes[key.strip()] = read_yaml(text, f"--set {key}")[0]
    return changes


def _add_training_arguments(parser: ArgumentParser) -> None:
    add_scenario_arguments(parser)
    parser.add_argument("--out", metavar="RUN", help="the run directory (default: runs/NAME)")
    parser.add_argument(
        "--algorithm", help="ppo (the default), trpo, a2c, recurrent_ppo, ddpg, td3, sac, dqn or qrdqn"
    )
    parser.add_argument("--seed", type=int)
    parser.add_argument("--device", default="cpu", help="where the networks learn: cpu (the default) or cuda")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="continue from the run's last checkpoint")
    existing.add_argument("--overwrite", action="store_true", help="replace an existing run")


def _get_training_options(options: Namespace) -> dict[str, Any]:
    source = Path(options.scenario).absolute()
    name = source.parent.name if source.name == "scenario.yaml" else source.stem
    keywords = {
        key: getattr(options, key)
        for key in ("scenario", "algorithm", "seed", "device", "resume", "overwrite")
    }
    return keywords | {"out": Path(options.out or Path("runs", name)), "changes": parse_changes(options)}


def _print_warning(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _defer_garbage_collection() -> None:
    """torch and JAX create a million objects, and traversing them repeatedly takes seconds."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def _run_pipeline(options: Namespace) -> CommandResult:
    _defer_garbage_collection()
    from ..api import run

    settings = _get_training_options(options)
    with show_progress() as progress:
        report = run(**settings, progress=progress, notify=_print_warning)
    return CommandResult(
        report,
        format_verdict(report, settings["out"]),
        report["accepted"] and not report["rehearsal"]["tripped"],
    )


def _run_train(options: Namespace) -> CommandResult:
    _defer_garbage_collection()
    from ..api import train

    with show_progress() as progress:
        result = train(**_get_training_options(options), progress=progress, notify=_print_warning)
    return CommandResult(
        result, "\n".join([*format_stages(result), f"Next: bumpless export {result['run']}"])
    )


def _add_run_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="a run directory")
    parser.add_argument(
        "--baseline-only", action="store_true", help="the tuned baseline with no network, as baseline.onnx"
    )


def _add_evaluate_arguments(parser: ArgumentParser) -> None:
    _add_run_arguments(parser)
    parser.add_argument("--equipment", metavar="FILE", help="judge under this equipment file's `limits`")


def _run_export(options: Namespace) -> CommandResult:
    _defer_garbage_collection()
    from ..api import export

    path = export(options.run, baseline_only=options.baseline_only, notify=_print_warning)
    flag = " --baseline-only" * options.baseline_only
    return CommandResult({"policy": str(path)}, f"Wrote {path}\nNext: bumpless evaluate {options.run}{flag}")


def _run_evaluate(options: Namespace) -> CommandResult:
    _defer_garbage_collection()
    from ..api import evaluate

    with show_progress() as progress:
        report = evaluate(
            options.run, baseline_only=options.baseline_only, equipment=options.equipment, progress=progress
        )
    return CommandResult(report, format_verdict(report, options.run), report["accepted"])


RUN = Command(
    "run",
    "Train, export, evaluate and rehearse a controller",
    _add_training_arguments,
    _run_pipeline,
    _RESUME_HINT,
)
TRAIN = Command(
    "train", "Tune the baseline and train a policy", _add_training_arguments, _run_train, _RESUME_HINT
)
EXPORT = Command("export", "Write a run's best policy as policy.onnx", _add_run_arguments, _run_export)
EVALUATE = Command(
    "evaluate", "Judge policy.onnx against the baseline", _add_evaluate_arguments, _run_evaluate
)
