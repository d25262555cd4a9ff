"""Each fault lasts as long as its cause, in the log, the recording, the status and the metrics."""

import pandas as pd
import pytest

from bumpless.api.connection import EquipmentConnection
from bumpless.deploy.hmi.commands import CommandDispatcher
from bumpless.deploy.hmi.metrics import LoopMetrics
from bumpless.deploy.hmi.status import build_status, format_status
from bumpless.deploy.policy_file import PolicyFile
from bumpless.deploy.recording.cycle_table import CycleTable
from bumpless.deploy.runtime.alarms import MAX_ANNOUNCEMENTS
from support import deploy_fixtures as fixtures
from support.commissioning_fixtures import install_virtual_plant, read_events, save_policy
from support.loop_harness import LoopHarness


@pytest.fixture
def run_faults(monkeypatch, tmp_path):
    """Engage, and return the status at each of `moments`, the announced messages and the recording."""

    def run_loop(faults, times_s, duration):
        file, policy = (
            fixtures.create_equipment_file(),
            PolicyFile.load(save_policy(tmp_path / "policy.onnx")),
        )
        plant, statuses, announced = install_virtual_plant(monkeypatch, file), [], []
        for fault in faults:
            plant.twin.inject_fault(fault)
        with EquipmentConnection(policy, file, None, announced.append) as link:
            link.open_equipment(1)
            loop = link.make_loop(policy, None)
            dispatcher = CommandDispatcher(loop, policy, file, link.event_log, link.list_request_refusals)

            def append_status():
                cycles = CycleTable(link.metadata["columns"], list(loop.cycle_log.recent_rows))
                statuses.append(
                    build_status(link.metadata, link.manifest, cycles, dispatcher.build_snapshot())
                )

            plant.at |= dict.fromkeys(times_s, append_status)
            loop.request_engage()
            loop.run(duration)
        return statuses, announced, link.recorder.directory

    return run_loop


def collect_metric(status, name):
    families = LoopMetrics(lambda: status | {"rejected_requests": 0}).collect()
    samples = [
        sample for family in families for sample in family.samples if sample.name == f"bumpless_{name}"
    ]
    return {next(iter(sample.labels.values())): sample.value for sample in samples}


def list_edges(recording, subject):
    messages = [event["message"].split("s  ", 1)[-1] for event in read_events(recording)]
    return [
        text.split(":")[0] for text in messages if subject in text and text.startswith(("alarm", "cleared"))
    ]


def test_simultaneous_faults_each_last_as_long_as_their_cause(run_faults):
    faults = ["bad level at 1 for 5", "bad ambient at 2 for 1", "permissive no_stop at 2 for 3"]
    statuses, _, recording = run_faults(faults, [2.8, 4, 5.6, 7], 8)
    texts = [f"{name} is bad or outside its range" for name in ("level", "ambient")]
    texts.append("the permissive no_stop is lost")
    active = [[collect_metric(status, "alarm_active")[text] for text in texts] for status in statuses]
    assert active == [[1, 1, 1], [1, 0, 1], [1, 0, 0], [0, 0, 0]]
    assert [collect_metric(statuses[-1], "alarm_cycles_total")[text] for text in texts] == [25, 5, 15]
    rows = pd.read_csv(recording / "cycles-000001.csv").set_index("elapsed_s")
    assert set(rows["faults"][2.6].split()) == {
        "bad_sensor:level",
        "bad_sensor:ambient",
        "permissive_lost:no_stop",
    }


@pytest.mark.parametrize(("name", "state"), [("cascade", "shadow"), ("no_stop", "tripped")])
def test_every_edge_of_a_permissive_is_logged_and_the_reason_is_current(run_faults, name, state):
    faults = [f"permissive {name} at {start} for 1" for start in (1, 3)]
    statuses, announced, recording = run_faults(faults, [1.8, 2.8, 3.8, 4.8], 5)
    expected = [f"the permissive {name} is lost", f"the permissive {name} was lost and has returned"] * 2
    assert [(status["state"], status["why"]) for status in statuses] == [(state, why) for why in expected]
    assert list_edges(recording, name) == ["alarm", "cleared"] * 2
    assert sum("has returned" in message for message in announced) == 2


def test_chattering_fault_is_fully_logged_but_announcements_are_limited(run_faults):
    _, announced, recording = run_faults(
        [f"permissive cascade at {start} for 0.4" for start in range(1, 10)], [], 10
    )
    assert list_edges(recording, "cascade") == ["alarm", "cleared"] * 9
    assert sum("alarm: the permissive" in message for message in announced) == MAX_ANNOUNCEMENTS


def test_link_loss_neither_clears_a_permissive_nor_raises_sensor_alarms():
    harness = LoopHarness("permissive cascade at 1 for 3", "dead at 2 for 1").run(5, engage=False)
    assert [message.split("s  ")[1] for message in harness.messages] == [
        "alarm: the permissive cascade is lost",
        "alarm: the equipment did not reply (lost)",
        "cleared: the equipment did not reply (no longer detected)",
        "cleared: the permissive cascade was lost and has returned",
    ]


def test_the_status_shows_the_setpoint_in_use_beside_the_one_read(run_faults):
    (status,), _, _ = run_faults(["setpoint level 12.5 for 1", "setpoint level 10 at 1"], [3], 4)
    assert "  level setpoint in use 12.5 cm, read 10 cm, allowed 11 to 13 cm" in format_status(status)
    assert (
        collect_metric(status, "setpoint")["level"],
        collect_metric(status, "setpoint_in_use")["level"],
    ) == (
        10,
        12.5,
    )
