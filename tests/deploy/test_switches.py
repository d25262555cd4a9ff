"""Actuators with levels, at the PLC's outputs: a staged pump in a register, and a heater on a coil."""

import numpy as np
import pytest

from bumpless.deploy.codegen.handshake_generator import generate_function_block
from bumpless.deploy.codegen.plc_handshake import PlcLogic, build_plc_settings
from bumpless.deploy.commissioning.pulse_plan import PulseGenerator
from bumpless.deploy.control.controller import Controller
from bumpless.deploy.control.dwell_time import count_dwell_periods
from bumpless.deploy.control.signal_spec import SignalSpec
from bumpless.deploy.drivers.driver import create_transport
from bumpless.deploy.drivers.tag_binding import bind_tags
from bumpless.deploy.drivers.tag_equipment import TagEquipment
from bumpless.deploy.safety.output_gate import GateError, OutputGate
from bumpless.deploy.safety.sensor_monitor import find_critical_signals
from bumpless.deploy.safety.site_limits import apply_site_limits
from bumpless.deploy.safety.status_codes import LoopState, OperatorRequest
from bumpless.deploy.safety.supervisor import Sample, Supervisor
from bumpless.plant.errors import InputError
from support import deploy_fixtures as fixtures
from support.decision_harness import NAN, DecisionHarness
from support.deploy_fixtures import PERIOD
from support.loop_harness import LoopHarness, serve_twin
from support.ports import allocate_port
from support.structured_text_interpreter import FunctionBlock

STAGED = {"range": None, "max_rate": None}
# In periods, the pump stays up for 5 and down for 3, and the heater for 4 (rounded up) and 6.
TIMES = {"pump": (1.0, 0.6), "heater": (0.7, 1.2)}
PLANT = {
    "actuators.pump": STAGED | {"levels": [4, 5, 6], "safe": 4, "min_on": 1.0, "min_off": 0.6},
    "actuators.heater": STAGED | {"levels": [0, 80], "start": 0, "min_on": 0.7, "min_off": 1.2},
}
COIL = {"coil": 0, "readback": {"discrete_input": 1}, "shed": "hold"}
TAGS = {"actuators.pump.type": "int16", "actuators.heater": None, "actuators": {"heater": COIL}}


class UnconstrainedPolicy:
    """A policy that returns `compute_command(applied)`, ignoring levels and dwell times."""

    memory_size = 0

    def __init__(self, compute_command):
        self.compute_command = compute_command

    def __call__(self, measured, setpoint, applied, authority, memory):
        return np.float32(self.compute_command(applied)).reshape(applied.shape), applied, memory


def invert_command(applied):
    return np.where(applied > [4.5, 40], [0, 0], [9, 70])


def create_harness(*faults, compute_command=invert_command, tags=None, **fields):
    return LoopHarness(
        *faults, policy=UnconstrainedPolicy(compute_command), plant=PLANT, tags=TAGS | (tags or {}), **fields
    )


def find_switches(log, name):
    """The times at which the PLC's output `name` changed, and the signs of the changes."""
    times, values = np.array([(scan["time"], scan["outputs"][name]) for scan in log.list_events("scan")]).T
    indices = np.flatnonzero(np.diff(values)) + 1
    return times[indices], np.sign(np.diff(values))[indices - 1]


def measure_dwell_times(log, name):
    """The on times before each step down, and the off times before each step up."""
    times, directions = find_switches(log, name)
    durations_s, direction_changes = np.diff(times), np.diff(directions)
    return durations_s[direction_changes < 0], durations_s[direction_changes > 0]


def test_a_policy_that_always_inverts_its_command_gets_exactly_the_minimum_times():
    harness = create_harness().run(12)
    assert not harness.summary["tripped"]
    assert [
        np.unique(durations_s.round(6)).tolist() for durations_s in measure_dwell_times(harness.log, "pump")
    ] == [[1.0], [0.6]]
    assert [
        np.unique(durations_s.round(6)).tolist() for durations_s in measure_dwell_times(harness.log, "heater")
    ] == [[0.8], [1.2]]
    assert set(harness.log.list_commands()) <= {(pump, heater) for pump in (4, 5, 6) for heater in (0, 80)}


def test_the_time_before_the_start_is_unknown_and_the_time_in_shadow_counts():
    immediate = create_harness().run(3)
    assert find_switches(immediate.log, "pump")[0][0] == pytest.approx(1.0, abs=0.051)
    assert find_switches(immediate.log, "heater")[0][0] == pytest.approx(1.2, abs=0.051)
    shadowed = create_harness()
    shadowed.events[2.0] = shadowed.loop.request_engage
    shadowed.run(5, engage=False)
    assert find_switches(shadowed.log, "heater")[0][0] <= shadowed.log.find_grant_time() + 2 * PERIOD


@pytest.mark.parametrize("is_link_dead", [False, True])
def test_a_switch_by_the_plc_or_a_dead_link_restarts_the_dwell_time(is_link_dead):
    harness = create_harness(*["dead at 1.7 for 0.4"] * is_link_dead, tags={"actuators.heater.shed": "local"})
    if not is_link_dead:
        harness.events[2.0] = lambda: harness.twin._local_commands.__setitem__(1, 80)
    harness.events[2.2] = harness.loop.request_engage
    harness.run(6, engage=False)
    times = find_switches(harness.log, "heater")[0]
    assert harness.log.find_grant_time() < 2.7
    assert times[0 if is_link_dead else 1] == pytest.approx(2.2 + (1.2 if is_link_dead else 0.8), abs=0.051)


@pytest.mark.parametrize("seed", range(12))
def test_minimum_times_hold_through_holds_fallbacks_lost_replies_and_engaging_again(seed):
    random = np.random.default_rng(seed)
    kinds = ["drop at {} once", "drop at {} for 0.25", "dead at {} for 0.15", "bad ambient at {} for 1"]
    kinds += ["force level 17 at {} for 0.5"]
    faults = [random.choice(kinds).format(3 * index + PERIOD * random.integers(10)) for index in range(1, 5)]
    harness = create_harness(*faults, compute_command=lambda _: random.uniform([3, -20], [7, 100]))
    harness.events |= {16.0: harness.loop.request_disengage, 16.4: harness.loop.request_engage}
    harness.run(20)
    assert not harness.summary["tripped"]
    for name, min_times_s in TIMES.items():
        for durations_s, minimum in zip(measure_dwell_times(harness.log, name), min_times_s, strict=True):
            assert len(durations_s) > 1
            assert durations_s.min() >= minimum - 1e-6


def test_a_switch_whose_acknowledgement_was_lost_is_not_reversed():
    harness = create_harness()
    receive = harness.twin.write_tags

    def drop_acknowledgement(values):
        if values["command.heater"] and not harness.log.list_events("fault"):
            harness.twin.inject_fault("drop for 0.3")
            harness.twin._update_faults()
        return receive(values)

    harness.twin.write_tags = drop_acknowledgement
    harness.run(4)
    assert harness.log.list_events("fault")
    assert measure_dwell_times(harness.log, "heater")[0][0] >= 0.8


def test_the_safe_action_bypasses_the_dwell_times():
    harness = create_harness("permissive no_stop at 1.3").run(3)
    assert harness.summary["tripped"]
    assert measure_dwell_times(harness.log, "heater")[0] == pytest.approx([PERIOD])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("ignore heater", "readback of heater disagrees"), ("overwrite heater 80 at 0.7", "readback of heater")],
)
def test_a_coil_that_does_not_follow_trips(fault, cause):
    assert cause in create_harness(fault).run(4).summary["cause"]


def test_a_readback_between_levels_blocks_engaging():
    harness = create_harness(tags={"actuators.pump.type": "float32", "actuators.pump.shed": "local"})
    harness.twin._local_commands[0] = 4.4
    harness.twin.run_until(PERIOD)
    harness.run(6)
    assert not harness.log.list_writes()
    assert "the readback of pump is bad" in harness.loop.refusals[0]


def test_the_decision_enforces_the_dwell_times_without_a_link():
    supervisor = Supervisor(fixtures.create_manifest(PLANT), UnconstrainedPolicy(invert_command))
    memory, applied, heater = supervisor.create_memory(1, LoopState.ACTIVE), np.float32([[5, 0]]), []
    for _ in range(18):
        rows = np.float32([[10, 40, 20]]), np.float32([[12, 50]]), applied, np.ones((1, 1), np.float32)
        decision, memory = supervisor.decide_cycle(memory, Sample(*rows, np.array([OperatorRequest.NONE])))
        applied = decision.command
        heater.append(applied[0, 1])
    assert heater == [0] * 6 + [80] * 4 + [0] * 6 + [80] * 2


def test_a_controller_enforces_the_dwell_times_without_the_guard():
    law = {"type": "expression", "commands": {"pump": "5", "heater": "80 - ambient"}}
    manifest = fixtures.create_manifest(PLANT, fallback=law)
    controller, applied, heater = Controller(manifest, manifest.fallback), np.float32([[5, 0]]), []
    memory = np.zeros((1, controller.memory_size), np.float32)
    for _ in range(18):
        measured = np.float32([[10, 40, applied[0, 1]]])
        applied, _, memory = controller(measured, np.float32([[12, 50]]), applied, 1, memory)
        heater.append(applied[0, 1])
    assert heater == [0] * 6 + [80] * 4 + [0] * 6 + [80] * 2


def test_a_time_is_rounded_up_to_whole_periods_and_at_least_one():
    assert [count_dwell_periods(time, 0.3) for time in (0, 0.3, 0.31, 2.1)] == [1, 1, 2, 7]


def create_settled_harness(kind="value"):
    """In control, with the pump at 5 and the heater at 40 for longer than any minimum time."""
    plant = PLANT | {"actuators.heater": PLANT["actuators.heater"] | {"levels": [0, 40, 80]}}
    actuators = fixtures.create_manifest(plant).model_dump()["actuators"]
    actuators["pump"]["kind"] = kind
    harness = DecisionHarness(plant, engaged=False, actuators=actuators)
    harness.policy.command_override = lambda _: np.float32([[5, 40]])
    assert (harness.step(operator_request=OperatorRequest.ENGAGE) + harness.run_cycles(9)).endswith("AA")
    return harness


@pytest.mark.parametrize(
    ("cycles", "expected_wait_cycles"),
    [
        ([{"has_reply": False}], 0),
        ([{"lose_write": True}, {}], 0),
        ([{"lose_write": True}, {"has_reply": False}], 6),
        ([{"lose_write": True}, {"has_reply": False, "stale": True}], 6),
        ([{"lose_write": True}, {"readback": [NAN, 40]}], 6),
        (
            [
                {"operator_request": OperatorRequest.DISENGAGE},
                {},
                {"operator_request": OperatorRequest.ENGAGE},
                {},
            ],
            0,
        ),
        (
            [
                {"operator_request": OperatorRequest.DISENGAGE},
                {"has_reply": False},
                {"operator_request": OperatorRequest.ENGAGE},
                {},
            ],
            4,
        ),
    ],
)
def test_the_dwell_times_restart_only_if_neither_a_readback_nor_an_acknowledgement_shows_the_output(
    cycles, expected_wait_cycles
):
    harness = create_settled_harness()
    for arguments in cycles:
        harness.step(**arguments)
    harness.policy.command_override = lambda _: np.float32([[5, 80]])
    assert [harness.step() and harness.command[1] for _ in range(8)].index(80) == expected_wait_cycles


@pytest.mark.parametrize(("readback", "state"), [(4.96, "a"), (5.04, "a"), (4.94, "s"), (5.06, "s")])
def test_a_readback_is_a_level_within_a_twentieth_of_a_step(readback, state):
    assert (
        DecisionHarness(PLANT, engaged=False).step(
            operator_request=OperatorRequest.ENGAGE, readback=[readback, 0]
        )
        == state
    )


def test_a_step_of_one_whose_write_was_lost_is_repeated():
    harness = create_settled_harness()
    harness.policy.command_override = lambda _: np.float32([[6, 40]])
    harness.step(lose_write=True)
    assert (harness.step(), harness.command) == ("h", [6, 40])


def test_a_velocity_respects_its_dwell_time_but_stops_at_once_in_a_hold():
    harness = create_settled_harness("velocity")
    harness.policy.command_override = lambda _: np.float32([[6, 40]])
    harness.step()
    harness.policy.command_override = lambda _: np.float32([[5, 40]])
    assert (harness.step(), harness.command) == ("A", [6, 40])
    assert (harness.step(skipped_slots=1), harness.command) == ("A", [6, 40])
    assert (harness.step(NAN), harness.command) == ("h", [4, 40])


def test_the_gate_rejects_a_value_between_levels():
    harness = create_harness(tags={"actuators.pump.type": "float32"})
    gate = OutputGate(fixtures.create_manifest(PLANT), harness.equipment)
    assert gate.write_command(LoopState.ARMING, [5, 80], [5, 0], 0, False, 1) == [5, 80]
    with pytest.raises(GateError, match=r"5\.5 for pump"):
        gate.write_command(LoopState.ARMING, [5.5, 80], [5, 0], 0, False, 1)
    assert len(harness.log.list_writes()) == 1


def test_an_installation_can_exclude_a_level():
    harness = create_harness(tags={"limits.pump.range": [4, 5.5]}).run(5)
    assert {pump for pump, _ in harness.log.list_commands()} == {4, 5}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actuators.pump": {"holding_register": None, "coil": 3, "type": None}}, "cannot hold 3 levels"),
        ({"actuators.pump": {"raw": [0, 1], "scaled": [4, 6]}}, "would hold the level 5 as 4"),
        ({"actuators.pump.shed": 4.5}, "none of the levels"),
        ({"limits.pump.range": [4, 4.5]}, "must keep two of the levels"),
        ({"limits.pump.max_rate": 1}, "does not apply"),
    ],
)
def test_wiring_that_cannot_represent_the_levels_is_refused(changes, message):
    file = fixtures.create_equipment_file(changes, fixtures.create_document(fixtures.MODBUS, TAGS).data)
    with pytest.raises(InputError, match=message):
        bind_tags(file, apply_site_limits(fixtures.create_manifest(PLANT), file))


def test_hysteresis_switches_at_its_thresholds_and_blend_signals_are_not_critical():
    pump = {"goal": "level", "sign": 1, "levels": [4, 5, 6], "on": [1, 2], "off": [-1, 0.5]}
    heater = {"goal": "temperature", "sign": 1, "levels": [0, 80], "on": [2], "off": [-2]}
    pump |= {"second_on": pump["on"], "second_off": pump["off"]}
    heater |= {"second_on": [12], "second_off": [8], "blend": {"ambient": 0.1}, "blend_offset": -2}
    manifest = fixtures.create_manifest(
        PLANT, fallback={"type": "hysteresis", "switches": {"pump": pump, "heater": heater}}
    )
    law = Controller(manifest, manifest.fallback)
    # Level, temperature, ambient, the applied levels and the expected levels. The setpoints are 12 and 50.
    cases = [
        (11.1, 48.1, 0, 4, 0, 4, 0),
        (10.9, 47.9, 20, 4, 0, 5, 80),
        (9.9, 51.9, 20, 4, 80, 6, 80),
        (11.4, 52.1, 20, 6, 80, 6, 0),
        (11.6, 43.1, 25, 6, 0, 5, 0),
        (12.9, 42.9, 25, 5, 0, 5, 80),
        (13.1, 37.9, 50, 6, 0, 4, 80),
    ]
    measured, applied, expected = np.hsplit(np.float32(cases), [3, 5])
    memory, commands = np.zeros((len(cases), law.memory_size), np.float32), []
    for _ in range(7):
        command, _, memory = law(measured, np.float32([[12, 50]] * len(cases)), applied, 1, memory)
        commands.append(command)
    assert (commands[0] == applied).all()
    assert (commands[-1] == expected).all()
    assert find_critical_signals(manifest) == {"level", "temperature"}


def test_a_pulse_is_a_step_to_the_next_level_and_back():
    generator = PulseGenerator(fixtures.create_manifest(PLANT), [[0, 0], [1, 0], [-1, 80], [0, 0]])
    initial_commands, memory, commands = np.float32([[4, 0], [6, 80]]), np.zeros((2, 3), np.float32), []
    for _ in range(4):
        command, _, memory = generator(None, None, initial_commands, None, memory)
        commands.append(command.ravel().tolist())
    assert commands == [[4, 0, 6, 80], [5, 0, 5, 80], [4, 80, 6, 0], [4, 0, 6, 80]]


@pytest.mark.parametrize(
    "heater",
    [
        {},
        {"raw": [0, 1], "scaled": [80, 0], "shed": 80},
        {"readback": {"input_register": 7, "type": "int16"}},
        {"holding_register": 2, "type": "int16", "readback": {"discrete_input": 1, "type": "bool"}},
    ],
)
def test_the_function_block_and_the_twin_agree_and_accept_only_levels(heater):
    signal_spec = SignalSpec.from_scenario(fixtures.create_scenario(PLANT))
    file = fixtures.create_equipment_file(
        {"actuators.heater": {"shed": 0} | heater}, fixtures.create_document(fixtures.MODBUS, TAGS).data
    )
    codecs = {point.name: point.codec for point in bind_tags(file, signal_spec)}
    block = FunctionBlock(generate_function_block(signal_spec, file))
    logic = PlcLogic(build_plc_settings(signal_spec, file), [5, 0])
    block.values["Output_pump"] = np.float32(5)
    grants = []
    for request, pump, heat in [(0, 5, 0), (1, 6, 80), (1, 4, 0), (1, 5, 80), (1, 7, 0), (1, 5, 0)]:
        commands = {"Command_pump": pump, "Command_heater": codecs["command.heater"].encode_value(heat)}
        variables = block(
            ScanMicroseconds=50_000, Enable=True, Echo=logic.counter, Request=request, **commands
        )
        logic.run_scan(50_000, logic.counter, bool(request), [pump, heat], [5, 0])
        readbacks = [
            codecs[f"readback.{name}"].decode_raw(variables[f"Readback_{name}"].item()) for name in TIMES
        ]
        assert (variables["Granted"], readbacks) == (logic.granted, logic.outputs)
        grants.append(logic.granted)
    assert grants == [False, True, True, True, False, False]


@pytest.mark.parametrize("driver", ["modbus", "opcua"])
def test_a_coil_and_a_boolean_node_over_a_real_socket(tmp_path, monkeypatch, driver):
    port, plant = allocate_port(), fixtures.create_scenario(PLANT)
    base, changes = fixtures.MODBUS, TAGS | {"port": port}
    if driver == "opcua":
        url = f"opc.tcp://127.0.0.1:{port}"
        base = {"driver": "opcua", "url": url, "security": "none", **fixtures.create_named_tags("ns=2;s=")}
        changes = {f"actuators.heater.{key}": None for key in ("type", "raw", "scaled")}
    monkeypatch.setattr("support.loop_harness.create_scenario", lambda: plant)
    file = fixtures.write_equipment_file(tmp_path, changes | {"handshake": "none"}, base)
    with serve_twin(file, tmp_path) as served:
        equipment = TagEquipment(file, SignalSpec.from_scenario(plant), create_transport(file, tmp_path))
        equipment.connect()
        try:
            assert {point.codec.type_name for point in equipment.points if point.signal == "heater"} == {
                "bool"
            }
            for command in ([6, 80], [4, 0]):
                equipment.write(command, None, None, 5)
                served.wait_periods(1)
                assert equipment.read(5).readback == served.twin.plc.outputs == command
        finally:
            equipment.close()
