"""The lines of JSON that the loop's process and the page's process exchange."""

from typing import TypedDict

from ..recording.metadata import RunMetadata
from .status_types import CommandReply, LoopSnapshot


class PageSettings(TypedDict):
    """The first line to the page's process."""

    metadata: RunMetadata
    run_name: str
    port: int  # 0 selects a free port.
    token: str


class LoopUpdate(TypedDict, total=False):
    """Every later line to the page's process."""

    row: list[float]
    snapshot: LoopSnapshot
    reply: CommandReply


class CommandMessage(TypedDict):
    """From the page's process to the loop."""

    number: int
    text: str
    source: str
    confirmation: tuple[str, float] | None  # The policy's SHA-256 digest and the authority.
