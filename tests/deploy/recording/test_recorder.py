"""The recorder's memory and disk use are bounded, and it never blocks the loop."""

import shutil
import signal
import time

import pandas as pd
import pytest

from bumpless.deploy.recording.file_format import FIXED_COLUMNS
from bumpless.deploy.recording.recorder import MAX_BACKLOG_BYTES, Recorder
from bumpless.deploy.recording.retention import QUOTA_VARIABLE, get_quota_bytes
from bumpless.deploy.recording.writer_process import ROWS_AFTER_TRIP, ROWS_BEFORE_TRIP
from bumpless.deploy.safety.status_codes import Cause, LoopState
from bumpless.plant.errors import InputError
from support.loop_harness import wait_until

METADATA = {"columns": FIXED_COLUMNS, "names": {"signals": ["=1+1"]}}


def make_row(number):
    return [number, 1.8e9, number / 10, 2, Cause.FROZEN, 0, 0] + [0.1] * (len(FIXED_COLUMNS) - 7)


def read_rows(recorder):
    return pd.concat(map(pd.read_csv, sorted(recorder.directory.glob("*.csv"))))


def test_oldest_parts_are_deleted_on_rotation(tmp_path):
    recorder = Recorder(tmp_path, METADATA | {"part_bytes": 100_000, "parts": 3}, is_lossless=True)
    for number in range(10_000):
        recorder(make_row(number))
    recorder.close()
    table = read_rows(recorder)
    assert (len(list(recorder.directory.glob("*.csv"))), recorder.dropped_count) == (3, 0)
    assert table["cycle"].tolist() == list(range(10_000 - len(table), 10_000))
    assert set(table["cause"]) == {"'=1+1 is frozen"}


def test_a_row_reaches_the_file_without_waiting_for_more(tmp_path):
    recorder = Recorder(tmp_path, METADATA)
    recorder(make_row(0))
    start_time = time.monotonic()
    wait_until(lambda: any(path.stat().st_size for path in recorder.directory.glob("*.csv")))
    assert time.monotonic() - start_time < 1
    recorder.process.kill()
    recorder.close()
    assert read_rows(recorder)["state"].tolist() == ["active"]


def test_stalled_writer_drops_and_counts_rows_without_blocking(tmp_path):
    recorder = Recorder(tmp_path, METADATA)
    recorder.process.send_signal(signal.SIGSTOP)
    row_count = 2 * MAX_BACKLOG_BYTES // (8 * len(FIXED_COLUMNS))
    for number in range(row_count):
        recorder(make_row(number))
    recorder.process.send_signal(signal.SIGCONT)
    recorder.close()
    assert 0.4 * row_count < recorder.dropped_count < 0.5 * row_count
    assert read_rows(recorder)["cycle"].tolist() == list(range(row_count - recorder.dropped_count))


QUOTA = {"owner": "this loop", "bytes": 800_000}


def record_rows(parent, row_count, quota=QUOTA, tripped_cycle=None, metadata=METADATA, close=True):
    recorder = Recorder(parent, metadata, is_lossless=True, quota=quota)
    for number in range(row_count):
        values = make_row(number)
        values[FIXED_COLUMNS.index("state")] = (
            LoopState.TRIPPED if number == tripped_cycle else LoopState.ACTIVE
        )
        recorder(values)
    if close:
        recorder.close()
    return recorder


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_quota_deletes_the_oldest_of_its_own_recordings_and_nothing_else(tmp_path):
    oldest, annotated = record_rows(tmp_path, 1000), record_rows(tmp_path, 1000)
    (annotated.directory / "notes.txt").write_text("the user's")
    others = [
        record_rows(tmp_path, 1000, quota=None).directory,  # As version 1 or --record stores it.
        record_rows(tmp_path, 1000, quota=QUOTA | {"owner": "another loop"}).directory,
        shutil.copytree(oldest.directory, tmp_path / "0 copy"),
    ]
    live = record_rows(tmp_path, 1000, close=False)
    wait_until(lambda: any(live.directory.glob("*.csv")))
    expected = [read_files(directory) for directory in others]
    newest = record_rows(tmp_path, 15_000)
    assert read_rows(live)["cycle"].min() == 0
    live.close()
    assert not oldest.directory.exists()
    assert [path.name for path in annotated.directory.iterdir()] == ["notes.txt"]
    assert [read_files(directory) for directory in others] == expected
    assert 0.4 * QUOTA["bytes"] < sum(map(len, read_files(newest.directory).values())) < 1.1 * QUOTA["bytes"]
    cycles = read_rows(newest)["cycle"].tolist()
    assert cycles == list(range(cycles[0], 15_000))


@pytest.mark.parametrize("quota", [QUOTA, None])
def test_cycles_around_a_trip_are_never_deleted(tmp_path, quota):
    metadata = METADATA | {"part_bytes": 100_000, "parts": 14}
    tripped = record_rows(tmp_path, 35_000, quota and quota | {"bytes": 2_000_000}, 14_000, metadata)
    record_rows(tmp_path, 8000)
    cycles = set(read_rows(tripped)["cycle"])
    assert cycles >= set(range(14_000 - ROWS_BEFORE_TRIP + 1, 14_000 + ROWS_AFTER_TRIP))
    assert not cycles & {0, 17_000}
    assert (tripped.directory / "recording.json").exists()


def test_recording_begins_once_its_directory_can_be_written(tmp_path):
    (parent := tmp_path / "recordings").touch()
    recorder = Recorder(parent, METADATA, quota=QUOTA)
    assert recorder.error
    parent.unlink()
    recorder(make_row(7))
    recorder.close()
    assert read_rows(recorder)["cycle"].tolist() == [7]
    assert (recorder.directory / "recording.json").exists()


def test_quota_variable_is_validated(monkeypatch, tmp_path):
    monkeypatch.setenv(QUOTA_VARIABLE, "500")
    assert get_quota_bytes(tmp_path) == 500_000_000
    monkeypatch.setenv(QUOTA_VARIABLE, "2 GB")
    with pytest.raises(InputError, match="whole number of megabytes"):
        get_quota_bytes(tmp_path)
