"""The interface between a subcommand and the entry point."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any, NamedTuple


class CommandResult(NamedTuple):
    data: Any  # Printed under --json.
    text: str  # Printed otherwise.
    ok: bool = True


class Command(NamedTuple):
    """`run` imports its dependencies when called, so that `--help` is fast. It reports progress on stderr."""

    name: str
    summary: str
    add_arguments: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], CommandResult]
    interrupt_hint: str = ""
