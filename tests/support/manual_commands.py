"""Runs the `bumpless` commands of a page of the manual, as written."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from support.paths import REPOSITORY_ROOT
from support.ports import allocate_port

BUMPLESS = Path(sys.executable).with_name("bumpless")


def extract_commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", (REPOSITORY_ROOT / page).read_text("utf-8"), re.DOTALL)
    lines = [line for block in blocks for line in block.replace("\\\n", " ").splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("bumpless ")]


def run_commands(command_lines, working_directory):
    """Return the stdout of every command but `twin`, which gets a free port. Raise on a nonzero exit."""
    options = {
        "cwd": working_directory,
        "text": True,
        "env": os.environ | {"BUMPLESS_STATE_DIR": str(working_directory / "state")},
    }
    outputs, twin = [], None
    try:
        for arguments in command_lines:
            if arguments[0] == "twin":
                _use_free_port(working_directory / arguments[arguments.index("--equipment") + 1])
                twin = subprocess.Popen(
                    [BUMPLESS, *arguments], stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, **options
                )
                next(line for line in twin.stderr if line.startswith("serving"))
                continue
            process = subprocess.run(
                [BUMPLESS, *arguments], stdin=subprocess.DEVNULL, capture_output=True, **options
            )
            if process.returncode:
                raise RuntimeError(f"bumpless {shlex.join(arguments)}\n{process.stderr}{process.stdout}")
            outputs.append(process.stdout)
    finally:
        if twin:
            twin.terminate()
            twin.communicate()
    return outputs


def _use_free_port(equipment):
    equipment.write_text(re.sub(r"port: \d+", f"port: {allocate_port()}", equipment.read_text()))
