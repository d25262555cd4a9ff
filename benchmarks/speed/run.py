"""Measures Bumpless side by side with an earlier commit and with other libraries, as Markdown tables.

    git worktree add ../old/bumpless a650b2d
    python benchmarks/speed/run.py gradient examples gymnasium dpc commands --reference ../old/bumpless

The reference is a checkout of commit a650b2d in a directory named `bumpless`. It needs numba, which
Bumpless no longer installs: add it to this environment, or pass `--reference-python`. Other libraries are
installed on first use, in environments of their own under build/speed. Use an idle Linux machine.

Row NAME is `measure_rows` of row_NAME.py. It runs the worker_*.py scripts in a checkout, and the peer_*.py
scripts in a peer's environment. Every measurement is appended to the results file, under a key that starts
with `current/`, `reference/` or `peer/`. After a change to the code, `--resume '^(reference|peer)'` reuses
the rest.
"""

import argparse
import importlib
import multiprocessing
import sys
from pathlib import Path

from context import BUILD_DIRECTORY, REPOSITORY_ROOT, SCRIPT_DIRECTORY, BenchmarkContext, Checkout
from tables import print_tables

ROWS = sorted(path.stem.removeprefix("row_") for path in SCRIPT_DIRECTORY.glob("row_*.py"))
ROWS_WITH_REFERENCE = {"commands", "examples", "gradient"}


def print_row(name, context):
    module = importlib.import_module(f"row_{name}")
    print(f"\n{name}: {module.__doc__.splitlines()[0]}", flush=True)
    print_tables(module.measure_rows(context))


def build_parser():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("rows", nargs="*", default=ROWS, metavar="ROW", help=f"any of {', '.join(ROWS)}; default: all")
    add("--reference", type=Path, metavar="DIRECTORY", help="the checkout of commit a650b2d")
    add("--reference-python", default=sys.executable, metavar="PYTHON", help="default: this interpreter")
    add("--only", nargs="+", metavar="NAME", help="measure only these examples, tasks or commands")
    add("--efforts", nargs="+", type=float, help="the values of training.effort that gymnasium and dpc try")
    add("--seeds", type=int, default=5, help="the seed count of gymnasium and learning; default: 5")
    add("--repeats", type=int, default=3, help="the repetitions of gradient and commands; default: 3")
    add("--results", type=Path, default=BUILD_DIRECTORY / "results.jsonl", metavar="FILE")
    add("--resume", nargs="?", const="", metavar="REGEX", help="reuse saved measurements whose key matches")
    return parser


def main():
    parser = build_parser()
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"unknown row {unknown.pop()}; expected one of {', '.join(ROWS)}")
    if not options.reference and (names := ROWS_WITH_REFERENCE & set(options.rows)):
        parser.error(f"--reference is required for {', '.join(sorted(names))}")
    current = Checkout("current", REPOSITORY_ROOT, sys.executable)
    reference = options.reference and Checkout(
        "reference", options.reference.resolve(), options.reference_python
    )
    for checkout in filter(None, (current, reference)):
        if not checkout.is_importable():
            parser.error(f"{checkout.python} does not import bumpless from {checkout.directory}")
        checkout.compile_bytecode()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    context = BenchmarkContext(
        current=current,
        reference=reference,
        results_path=options.results,
        resume_pattern=options.resume,
        subset=options.only,
        efforts=options.efforts,
        seeds=range(options.seeds),
        repeat_count=options.repeats,
    )
    has_failed = False
    for name in options.rows:
        # A new process, so that one row's imports and threads do not affect the next row's timing.
        process = multiprocessing.get_context("spawn").Process(target=print_row, args=(name, context))
        process.start()
        process.join()
        has_failed |= process.exitcode != 0
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
