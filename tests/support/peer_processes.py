"""Starts programs that share no code with our drivers. `.ci/run` installs them; elsewhere tests skip."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.loop_harness import wait_until

PEERS_DIRECTORY = Path(__file__).with_name("peers")


def require_dependency(is_present, description):
    if not is_present:
        (pytest.fail if os.environ.get("BUMPLESS_REQUIRE_PEERS") else pytest.skip)(
            f"needs {description}; see .ci/run"
        )


@contextmanager
def run_process(*command, prints_ready=True):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert not prints_ready or "ready\n" in iter(process.stdout.readline, "")
            yield process
        finally:
            process.kill()


@contextmanager
def open_serial_pair(directory):
    require_dependency(shutil.which("socat"), "socat")
    ends = directory / "client_port", directory / "server_port"
    with run_process("socat", *(f"pty,raw,echo=0,link={end}" for end in ends), prints_ready=False):
        wait_until(lambda: all(end.exists() for end in ends))
        yield tuple(map(str, ends))


def run_libmodbus_server(directory, *arguments):
    query = ["pkg-config", "--cflags", "--libs", "libmodbus"]
    flags = (
        shutil.which("cc")
        and shutil.which(query[0])
        and subprocess.run(query, capture_output=True, text=True).stdout
    )
    require_dependency(flags and flags.strip(), "libmodbus-dev, pkg-config and a C compiler")
    subprocess.run(
        ["cc", PEERS_DIRECTORY / "modbus_server.c", "-o", directory / "server", *flags.split()], check=True
    )
    return run_process(directory / "server", *arguments)


def run_node_opcua_server(directory, port):
    require_dependency(
        shutil.which("node") and (PEERS_DIRECTORY / "node_modules/node-opcua").is_dir(), "node-opcua"
    )
    return run_process("node", PEERS_DIRECTORY / "opcua_server.js", port, directory)


def run_mbpoll(port, *arguments, write=()):
    """Return the values that mbpoll reads."""
    require_dependency(shutil.which("mbpoll"), "mbpoll")
    command = ["mbpoll", "-1", "-0", "-q", "-o", "5", "-p", str(port), *arguments, "127.0.0.1", *write]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [float(line.split()[1]) for line in out.splitlines() if line.startswith("[")]
