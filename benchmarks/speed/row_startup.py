"""Wall time of `--help`, and of `deploy` up to its first Modbus read, against importing stable-baselines3."""

import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml
from context import REPOSITORY_ROOT
from measurement import measure_alternately, measure_process
from tables import build_comparison_row

PEER_PROGRAM = "import stable_baselines3"


def measure_first_read(checkout, run_directory):
    """Seconds from the start of the process until its first request reaches a loopback socket."""
    with tempfile.TemporaryDirectory() as directory, socket.create_server(("127.0.0.1", 0)) as server:
        equipment = yaml.safe_load((REPOSITORY_ROOT / "configs/quadruple_tank.modbus.yaml").read_text())
        equipment_path = Path(directory, "equipment.yaml")
        equipment_path.write_text(
            yaml.safe_dump(equipment | {"host": "127.0.0.1", "port": server.getsockname()[1]})
        )
        server.settimeout(30)
        command = [
            *checkout.command,
            "deploy",
            run_directory,
            "--equipment",
            equipment_path,
            "--state-dir",
            directory,
        ]
        start_time = time.perf_counter()
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, env=checkout.build_environment()) as process:
            try:
                with server.accept()[0] as connection:
                    assert connection.recv(1)
                    elapsed_s = time.perf_counter() - start_time
                    process.kill()  # Before the connection closes, or it would report that.
            finally:
                process.kill()
    return elapsed_s


def measure_rows(context):
    run_directory, peer = context.train_briefly("quadruple_tank"), f"`{PEER_PROGRAM}`"
    help_s, deploy_s, import_s = measure_alternately(
        lambda: context.current.measure_command("--help", is_pinned=False).wall_s,
        lambda: measure_first_read(context.current, run_directory),
        lambda: measure_process(sys.executable, "-c", PEER_PROGRAM, is_pinned=False).wall_s,
    )
    yield build_comparison_row("`--help`", help_s, peer, import_s, "s", 4)
    yield build_comparison_row("`deploy` up to its first read", deploy_s, peer, import_s, "s", 2)
