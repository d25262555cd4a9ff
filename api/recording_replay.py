"""`replay`: reproduces a recording's decisions."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ..plant.atomic_write import write_atomically
from ..plant.errors import InputError
from .deployment import load_policy

if TYPE_CHECKING:
    from .result_types import ReplayResult


def replay(
    recording: str | Path, *, policy: str | Path | None = None, out: str | Path | None = None
) -> ReplayResult:
    """Feed a recording's inputs to the supervisor again, and plot the cycles around each trip.

    Args:
        recording: The recording's directory.
        policy: Another policy, whose commands for the same inputs are compared with the recorded ones.
        out: The HTML page to write; by default replay.html in the recording.
    """
    from ..deploy.commissioning.replay import RecordingReplay
    from ..deploy.commissioning.replay_report import ReplayReport, format_replay_summary
    from ..deploy.recording.reader import Recording

    recorded = Recording(recording)
    page_path = Path(out) if out else recorded.directory / "replay.html"
    if page_path.suffix != ".html":
        raise InputError(f"{page_path}: the page's name must end in .html")
    report = ReplayReport(recorded)
    for cycle in RecordingReplay(recorded, load_policy(policy) if policy else None):
        report.add_cycle(cycle)
    result = report.build_summary()
    if not result["cycles"]:
        raise InputError(f"{recording}: holds no cycles")
    write_atomically(page_path, report.render_page(format_replay_summary(result)).encode())
    return {"ok": result["reproduced"] == result["cycles"], **result, "page": str(page_path)}
