"""What a row measures with: the two checkouts, the peers' environments and the results file."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from measurement import measure_process, pin_to_one_core

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
REPOSITORY_ROOT = SCRIPT_DIRECTORY.parents[1]
BUILD_DIRECTORY = REPOSITORY_ROOT / "build/speed"
EXIT_CODES_WITH_VERDICT = (0, 1)  # 1 is a rejected policy, which is a result and not a failure.


def run_worker(python, script, arguments, environment=None):
    """Runs a script of this directory on one core, and returns the JSON on its last line of output."""
    output = subprocess.check_output(
        [python, SCRIPT_DIRECTORY / f"{script}.py", json.dumps(arguments, default=str)],
        text=True,
        env=environment,
        preexec_fn=pin_to_one_core,
    )
    return json.loads(output.splitlines()[-1])


@dataclass(frozen=True)
class Checkout:
    name: str  # "current" or "reference".
    directory: Path
    python: str

    @property
    def command(self):
        return [self.python, "-P", "-c", "import sys; from bumpless.cli.main import main; sys.exit(main())"]

    def build_environment(self, cache_directory=None):
        """`cache_directory` holds all compiled code. By default it persists between measurements."""
        cache = str(cache_directory or BUILD_DIRECTORY / "cache" / self.name)
        return os.environ | {
            "PYTHONPATH": str(self.directory.parent),
            "BUMPLESS_CACHE": cache,
            "NUMBA_CACHE_DIR": cache,
            "BUMPLESS_STATE_DIR": str(BUILD_DIRECTORY / "state"),
        }

    def compile_bytecode(self):
        """As an installation does. Otherwise the first measurement would include it, or every one."""
        packages = [self.directory / name for name in ("api", "cli", "deploy", "plant", "policies", "sims")]
        subprocess.run([self.python, "-m", "compileall", "-q", *packages], check=True)

    def is_importable(self):
        """False if `bumpless` resolves to another directory, such as that of an editable install."""
        program = "import bumpless.cli as package; print(package.__file__)"
        path = subprocess.check_output(
            [self.python, "-P", "-c", program], env=self.build_environment(), text=True
        )
        return Path(path.strip()).resolve().is_relative_to(self.directory)

    def measure_command(self, *arguments, cache_directory=None, **options):
        environment = self.build_environment(cache_directory)
        return measure_process(
            *self.command, *arguments, exit_codes=EXIT_CODES_WITH_VERDICT, env=environment, **options
        )

    def run_worker(self, script, cache_directory=None, **arguments):
        return run_worker(self.python, script, arguments, self.build_environment(cache_directory))


def install_peers(name):
    """Returns the interpreter of a virtual environment with requirements/`name`.txt installed."""
    directory = BUILD_DIRECTORY / "environments" / name
    python, installed = directory / "bin/python", directory / "requirements.txt"
    requirements = SCRIPT_DIRECTORY / f"requirements/{name}.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        subprocess.run([python, "-m", "pip", "install", "-qr", requirements], check=True)
        installed.write_text(requirements.read_text())
    return python


@dataclass(frozen=True)
class BenchmarkContext:
    """The options of run.py, whose help explains them."""

    current: Checkout
    reference: Checkout | None
    results_path: Path
    resume_pattern: str | None
    subset: list[str] | None
    efforts: list[float] | None
    seeds: range
    repeat_count: int

    def select_cases(self, names):
        return [name for name in names if not self.subset or name in self.subset]

    def load_or_measure(self, key, measure):
        """The last saved value of `key` if it may be resumed. Otherwise `measure()`, which is then saved."""
        if (
            self.resume_pattern is not None
            and re.search(self.resume_pattern, key)
            and self.results_path.exists()
        ):
            saved = dict(map(json.loads, self.results_path.read_text().splitlines()))
            if key in saved:
                return saved[key]
        value = measure()
        with self.results_path.open("a") as results:
            results.write(json.dumps([key, value]) + "\n")
        return value

    def run_peer(self, environment_name, script, **arguments):
        key = "/".join(["peer", script, *(f"{name}={value}" for name, value in arguments.items())])
        return self.load_or_measure(
            key, lambda: run_worker(install_peers(environment_name), script, arguments)
        )

    def train_briefly(self, example):
        """Returns a run directory. Its graph has the default size, however little the network has learned."""
        directory = BUILD_DIRECTORY / "runs/brief" / example
        arguments = ("run", example, "--out", directory, "--overwrite", "--set=training.effort=0.03")
        self.load_or_measure(f"current/brief/{example}", lambda: self.current.measure_command(*arguments))
        return directory
