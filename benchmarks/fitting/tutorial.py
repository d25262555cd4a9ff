"""Runs the commands of docs/tutorial.md as written."""

import argparse
import sys
import tempfile
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(REPOSITORY_ROOT / "tests"))

from support.manual_commands import extract_commands, run_commands  # noqa: E402

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "log_directory",
        nargs="?",
        type=Path,
        default=REPOSITORY_ROOT.parent / "shared/data/tclab_two_heaters",
    )
    log_directory = parser.parse_args().log_directory
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / "logs").symlink_to(log_directory.resolve())
        print("\n".join(run_commands(extract_commands("docs/tutorial.md"), Path(directory))))
