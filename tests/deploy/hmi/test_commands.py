"""An operator's commands, the swap, replay and the shadow summary, on a virtual clock."""

import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bumpless.api import connection, deploy, replay
from bumpless.api.connection import EquipmentConnection
from bumpless.cli.main import main
from bumpless.deploy.hmi.commands import CommandDispatcher, Confirmation
from bumpless.deploy.policy_file import PolicyFile
from bumpless.deploy.recording import event_log
from bumpless.deploy.runtime.clock import RealClock
from bumpless.deploy.runtime.trip_latch import Installation
from bumpless.plant.errors import InputError
from support import deploy_fixtures as fixtures
from support.commissioning_fixtures import install_virtual_plant, read_events, save_policy

REJECTED = {"accepted": False, "reasons": ["it costs more"], "cost": {}, "episodes": 1000, "digest": ""}


@pytest.fixture
def policy(tmp_path):
    return save_policy(tmp_path / "policy.onnx")


@pytest.fixture
def plant(monkeypatch):
    return install_virtual_plant(monkeypatch, fixtures.create_equipment_file({"actuators.pump.shed": 5}))


def run_script(plant, policy, script, duration=10, tags=None, step=None):
    """`script` maps a time to a command or a callable. Return the replies and the recording."""
    replies, file, policy = [], fixtures.create_equipment_file(tags), PolicyFile.load(policy)
    with EquipmentConnection(policy, file, None, lambda _: None) as link:
        link.open_equipment(1)
        loop = link.make_loop(step or policy, None)
        dispatcher = CommandDispatcher(loop, policy, file, link.event_log, link.list_request_refusals)

        def send_command(text, confirmation=None):
            replies.append(dispatcher.dispatch_command(text, "test", confirmation))

        for time_s, action in script.items():
            arguments = action if isinstance(action, tuple) else (action,)
            plant.at[time_s] = action if callable(action) else partial(send_command, *arguments)
        loop.run(duration)
    return replies, link.recorder.directory


def read_rows(recording):
    return pd.concat(map(pd.read_csv, sorted(Path(recording).glob("cycles-*.csv"))))


def test_commands_take_the_loop_through_a_trip_and_each_is_recorded(plant, policy):
    plant.twin.inject_fault("bad level at 3 s for 2 s")
    script = {0.4: "reset", 1: "engage", 4.4: "engage", 6: "reset", 7: "engage", 9: "disengage", 9.4: "dance"}
    replies, recording = run_script(plant, policy, script)
    outcomes = ["refused", "taken", "refused", "taken", "taken", "taken", "invalid"]
    assert [reply.outcome for reply in replies] == outcomes
    assert "level is bad" in replies[2].message
    granted = [
        scan["granted"]
        for time_s in (0.8, 2.5, 6.5, 8.5, 9.6)
        for scan in plant.log.list_events("scan", time_s)[:1]
    ]
    assert granted == [False, True, False, True, False]
    logged = [(event["command"], event["outcome"]) for event in read_events(recording) if "command" in event]
    assert logged == list(zip(script.values(), outcomes, strict=True))


def test_engage_command_has_the_same_preconditions_as_engage_at_startup(plant, policy, tmp_path, state_dir):
    def get_engage_reply(policy, **options):
        return run_script(plant, policy, {0.2: "engage"}, 1, **options)[0][0].message

    assert "was not accepted" in get_engage_reply(save_policy(tmp_path / "rejected.onnx", verdict=REJECTED))
    assert "handshake: is required" in get_engage_reply(policy, tags={"handshake": None})
    other = Installation(fixtures.create_equipment_file(), state_dir, print)
    assert other.acquire_outputs()
    assert "another `bumpless deploy`" in get_engage_reply(policy)

    def latch_and_close():
        other.latch_trip("its own fault", dict)
        other.close()

    assert (
        "its own fault" in run_script(plant, policy, {0.2: latch_and_close, 0.4: "engage"}, 1)[0][0].message
    )
    assert not plant.log.list_writes()


def test_authority_is_ramped_and_validated(plant, policy):
    invalid_commands = {
        0.4: "authority 101%",
        0.6: "authority nan",
        0.8: "authority -0.1",
        1.0: "authority 50",
    }
    replies, recording = run_script(plant, policy, {0.2: "engage", **invalid_commands, 2: "authority 35%"}, 4)
    assert [reply.outcome for reply in replies[1:]] == ["invalid"] * 4 + ["taken"]
    authorities = read_rows(recording)["authority"].drop_duplicates().tolist()
    assert authorities == pytest.approx([1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.35])


def test_swap_and_rollback_are_bumpless_and_keep_the_heartbeat(plant, policy, tmp_path):
    stronger = save_policy(tmp_path / "stronger.onnx", 0.1)
    replies, recording = run_script(
        plant, policy, {0.2: "engage", 3: f"swap {stronger}", 5: "swap previous"}, 7
    )
    assert [reply.outcome for reply in replies] == ["taken"] * 3
    rows = read_rows(recording)
    for time_s, gain in ((3, 0.1), (5, fixtures.GAIN)):
        before, first, second = plant.log.list_commands(time_s - 0.3)[:3]
        assert first == before
        row = rows[rows["elapsed_s"] > time_s + 0.1].iloc[0]
        assert second[0] - first[0] == pytest.approx(
            gain * (row["setpoint.level"] - row["measured.level"]), abs=1e-5
        )
    echoes = [write["handshake.echo"] for write in plant.log.list_writes(1, 7)]
    assert set(np.diff(echoes)) == {4}
    assert all(scan["granted"] for scan in plant.log.list_events("scan", 1, 7))
    assert set(rows["state"][5:-1]) == {"active"}
    assert replay(recording)["reproduced"] == len(rows)


@pytest.mark.parametrize(
    ("sources", "gain"),
    [
        (["a", "previous"], fixtures.GAIN),
        (["a", "b"], 0.05),
        (["a", "b", "previous"], fixtures.GAIN),
        (["a", "policy"], fixtures.GAIN),
    ],
)
def test_the_last_swap_of_a_period_wins(plant, policy, tmp_path, sources, gain):
    paths = {
        "a": save_policy(tmp_path / "a.onnx", 0.1),
        "b": save_policy(tmp_path / "b.onnx", 0.05),
        "policy": policy,
    }
    script = {2.9 + index / 100: f"swap {paths.get(name, name)}" for index, name in enumerate(sources)}
    replies, recording = run_script(plant, policy, {0.2: "engage", **script}, 4)
    assert {reply.outcome for reply in replies} == {"taken"}
    rows = read_rows(recording)
    assert rows["policy"].nunique() == 1 + (gain != fixtures.GAIN)
    row = rows.iloc[-2]
    error = row["setpoint.level"] - row["measured.level"]
    assert row["command.pump"] - row["applied.pump"] == pytest.approx(gain * error, abs=1e-5)
    assert replay(recording)["reproduced"] == len(rows)


@pytest.mark.parametrize("change", ["authority 100%", "swap {other}"])
@pytest.mark.parametrize(
    ("time_s", "outcome"), [(0.4, "refused"), (0.95, "refused"), (0.99, "taken"), (1.1, "taken")]
)
def test_a_confirmation_engages_only_what_it_named(plant, policy, tmp_path, change, time_s, outcome):
    """The change comes before the confirmation, between it and the next cycle, or while arming."""
    confirmation = Confirmation(PolicyFile.load(policy).sha256, 0.0)
    change = change.format(other=save_policy(tmp_path / "other.onnx", 0.1))
    replies, recording = run_script(
        plant, policy, {0.2: "authority 0%", time_s: change, 0.97: ("engage", confirmation)}, 3
    )
    assert outcome == replies[-1 if outcome == "refused" else 1].outcome
    assert (plant.log.find_grant_time(), "active" in set(read_rows(recording)["state"])) == (None, False)
    assert any(
        "confirmation was for" in (text := event["message"]) or "after the request" in text
        for event in read_events(recording)
    )


INCOMPATIBLE_POLICIES = {
    "was not accepted": {"verdict": REJECTED},
    "its period is 0.1 s": {"changes": {"period": 0.1}},
    "sensors.level.unit is mm, not cm": {"changes": {"sensors.level.unit": "mm"}},
    "actuators.pump.max_rate is 9.0, not 2.0": {"changes": {"actuators.pump.max_rate": 9}},
    "limits.level.trip is [0.5, 19.0]": {"changes": {"limits.level.trip": [0.5, 19]}},
    "level is outside what the policy saw in training": {"envelope": {"level": (1, 2)}},
    "running already": {},
}


def test_incompatible_policy_is_refused_and_control_continues(plant, policy, tmp_path):
    (tmp_path / "text.onnx").write_text("no policy")
    sources = [
        save_policy(tmp_path / f"{index}.onnx", **fields)
        for index, fields in enumerate(INCOMPATIBLE_POLICIES.values())
    ]
    sources += ["previous", tmp_path / "text.onnx", tmp_path / "absent.onnx"]
    script = {0.2: "engage"} | {2 + index / 5: f"swap {source}" for index, source in enumerate(sources)}
    replies, recording = run_script(plant, policy, script, 5)
    causes = [*INCOMPATIBLE_POLICIES, "no other policy", "not an ONNX file", "not a policy file"]
    for reply, cause in zip(replies[1:], causes, strict=True):
        assert (reply.outcome != "taken", cause in reply.message) == (True, True), reply
    rows = read_rows(recording)
    assert (set(rows["policy"]), set(rows["state"][5:-1])) == ({0}, {"active"})


@pytest.fixture
def faulted_recording(plant, tmp_path, monkeypatch):
    judged_limits = {"actuators": {"pump": {"range": [0, 10], "max_rate": 0.1}}}
    verdict = REJECTED | {"accepted": True, "reasons": []} | judged_limits
    policy = save_policy(tmp_path / "policy.onnx", verdict=verdict)
    monkeypatch.setattr(event_log, "CHECKPOINT_INTERVAL_CYCLES", 40)
    faults = ["late at 2 s for 0.3 s", "force level 17 at 4 s for 0.5 s", "bad level at 12 s for 2 s"]
    for fault in [*faults, "permissive no_stop at 19 s"]:
        plant.twin.inject_fault(fault)
    step, calls = PolicyFile.load(policy), iter(range(1000))

    def run_failing_policy(*inputs):
        if (call := next(calls)) in (8, 50):
            raise TimeoutError if call == 8 else ValueError
        return step(*inputs)

    run_failing_policy.memory_size = 1
    script = {0.2: "engage", 3: "authority 0.3", 15: "reset", 16: "engage"}
    return run_script(plant, policy, script, 22, {"limits": {"pump": {"max_rate": 0.1}}}, run_failing_policy)[
        1
    ]


def test_replay_reproduces_every_decision_and_draws_each_trip(faulted_recording, capfd):
    rows = read_rows(faulted_recording)
    assert (rows["state"].nunique(), set(rows["policy_outcome"])) == (6, {0, 1, 2})
    assert main(["replay", str(faulted_recording), "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert result["reproduced"] == result["cycles"] == len(rows) == 110
    assert [trip["cause"] for trip in result["trips"]] == [
        "level is bad or outside its range",
        "the permissive no_stop is lost",
    ]
    assert len(re.findall("<h2>Trip at", Path(result["page"]).read_text())) == 2


def test_replay_detects_a_one_bit_difference(faulted_recording):
    rows = read_rows(faulted_recording)
    rows.loc[30, "command.pump"] = float(
        np.nextafter(np.float32(rows.loc[30, "command.pump"]), np.float32(99))
    )
    rows.to_csv(faulted_recording / "cycles-000001.csv", index=False)
    result = replay(faulted_recording)
    assert (result["ok"], result["different"]) == (False, 1)
    assert (result["first_difference"]["cycle"], result["first_difference"]["column"]) == (30, "command.pump")


def test_replay_resumes_at_a_checkpoint_after_missing_rows(faulted_recording):
    path = faulted_recording / "cycles-000001.csv"
    header, *lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join([header, *lines[25:]])[:-9])
    result = replay(faulted_recording)
    assert (result["ok"], result["undecided"], result["reproduced"], result["different"]) == (
        False,
        15,
        69,
        0,
    )


def test_replay_shows_what_another_policy_would_have_commanded(plant, policy, tmp_path):
    recording = deploy(policy, fixtures.create_equipment_file(), duration=4)["recording"]
    result = replay(recording, policy=save_policy(tmp_path / "other.onnx", 0.05))
    # The heater's setpoint is 10 above its temperature; on the first of 20 cycles neither policy moves.
    heater = result["other"]["heater"]
    assert (heater["largest_difference"], heater["mean_difference"]) == pytest.approx((0.3, 0.285), abs=0.003)
    assert replay(recording, policy=policy)["other"]["pump"]["largest_difference"] == 0
    with pytest.raises(InputError, match="its period is"):
        replay(recording, policy=save_policy(tmp_path / "other.onnx", changes={"period": 0.1}))


def test_invalid_recording_raises_input_error(faulted_recording, tmp_path):
    with pytest.raises(InputError, match="not a recording"):
        replay(tmp_path)
    with pytest.raises(InputError, match=r"must end in \.html"):
        replay(faulted_recording, out=faulted_recording / "recording.json")
    with (faulted_recording / "cycles-000001.csv").open("a") as file:
        file.write("1,2,3\n")
    with pytest.raises(InputError, match=r"csv:112: is damaged"):
        replay(faulted_recording)
    (faulted_recording / "recording.json").write_text('{"format": 9}')
    with pytest.raises(InputError, match="has format 9"):
        replay(faulted_recording)


def test_a_shadow_run_ends_with_its_summary(plant, tmp_path, capfd):
    policy = save_policy(tmp_path / "policy.onnx", envelope={"level": (8, 14)})
    for fault in ("bad ambient at 1.9 s for 1 s", "force level 15 at 5.9 s for 2 s"):
        plant.twin.inject_fault(fault)
    summary = deploy(policy, fixtures.create_equipment_file(), duration=10)["shadow"]
    assert summary["sensors"]["ambient"]["readable_share"] == 45 / 50
    assert summary["sensors"]["level"]["in_envelope_share"] == 40 / 50
    heater = summary["actuators"]["heater"]
    assert (heater["present_mean"], heater["policy_mean"]) == pytest.approx((40, 40.196), abs=0.005)
    assert summary["goals"]["temperature"]["mean_error"] == pytest.approx(10, abs=0.02)
    assert summary["concerns"][:3] == [
        "level was outside what the policy saw in training on 20% of the cycles",
        "ambient was unreadable on 10% of the cycles",
        "ambient never changed: make sure that it is live",
    ]
    file = fixtures.write_equipment_file(tmp_path).path
    assert main(["deploy", str(policy), "--equipment", str(file), "--duration", "1"]) == 0
    output = capfd.readouterr().out
    assert "too few to judge" in output
    assert "cannot show that it controls better" in output
    assert not plant.log.list_writes()


def test_a_shadow_run_with_no_good_reading_still_has_a_summary(plant, policy):
    plant.twin.inject_fault("bad level")
    plant.twin.run_until(1)
    summary = json.loads(
        json.dumps(deploy(policy, fixtures.create_equipment_file(), duration=0.2)["shadow"], allow_nan=False)
    )
    assert "level was unreadable on 100% of the cycles" in summary["concerns"]


def test_bad_setpoint_in_shadow_raises_no_readback_concern(plant, policy):
    plant.twin.inject_fault("setpoint level 3")
    plant.twin.run_until(1)
    summary = deploy(policy, fixtures.create_equipment_file(), duration=10)["shadow"]
    assert summary["actuators"]["pump"]["policy_mean"] is None
    assert [concern for concern in summary["concerns"] if "readback" in concern] == []
    assert "the guard raised an alarm on 100% of the cycles" in summary["concerns"]


def test_a_duration_inside_a_long_period_releases_early_and_is_replayed(monkeypatch, tmp_path):
    changes, file = (
        {"period": 900, "episode": 90_000},
        fixtures.create_equipment_file({"handshake.timeout": 4500}),
    )
    plant = install_virtual_plant(monkeypatch, file)
    monkeypatch.setattr(connection, "RealClock", RealClock)
    result = deploy(save_policy(tmp_path / "policy.onnx", changes=changes), file, engage=True, duration=0.1)
    assert [write["handshake.request"] for write in plant.log.list_writes()] == [0, 0]
    rows = read_rows(result["recording"])
    assert (rows["state"].tolist(), rows["early"].tolist(), result["alarms"]) == (
        ["arming", "shadow"],
        [0, 1],
        {},
    )
    assert replay(result["recording"])["reproduced"] == 2
