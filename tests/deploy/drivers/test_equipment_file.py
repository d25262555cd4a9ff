"""Equipment files, and the tags that they describe."""

import math
import re

import pytest

from bumpless.deploy.control.signal_spec import SignalSpec
from bumpless.deploy.drivers.codec import TagCodec
from bumpless.deploy.drivers.modbus_registers import RegisterLayout, build_layouts, plan_blocks
from bumpless.deploy.drivers.tag_binding import Point, bind_tags
from bumpless.deploy.safety.site_limits import apply_site_limits
from bumpless.plant.equipment import load_equipment
from bumpless.plant.errors import InputError
from bumpless.plant.scenario.loader import load_scenario
from bumpless.plant.tags import Tag
from bumpless.sims.twin.fault_injection import parse_fault
from support import deploy_fixtures as fixtures
from support.paths import REPOSITORY_ROOT

OPCUA = {
    "driver": "opcua",
    "url": "opc.tcp://127.0.0.1:4840",
    "server_certificate": "a.der",
    **fixtures.create_named_tags(),
}


def make_layout(address=0, signal_unit="", **keys):
    tag = Tag.model_validate({"holding_register": address, **keys})
    return RegisterLayout(Point("sensor", "x", tag, TagCodec(tag, tag.type, signal_unit), ()))


@pytest.mark.parametrize(
    ("keys", "value", "words"),
    [
        ({"type": "float32"}, 123.456, "42F6 E979"),
        ({"type": "REAL", "order": "CDAB"}, 123.456, "E979 42F6"),
        ({"type": "float32", "order": "BADC"}, 123.456, "F642 79E9"),
        ({"type": "float32", "order": "dcba"}, 123.456, "79E9 F642"),
        ({"type": "float64", "order": "CDAB"}, 1 + 2**-52, "0001 0000 0000 3FF0"),
        ({"type": "int16"}, -100, "FF9C"),
        ({"type": "WORD"}, 40000, "9C40"),
        ({"type": "DINT", "order": "CDAB"}, -2, "FFFE FFFF"),
        ({"type": "uint32"}, 4e9, "EE6B 2800"),
        ({"type": "int16", "raw": [4000, 20000], "scaled": [100, 0]}, 25, "3E80"),
        (
            {"type": "int16", "raw": [0, 1000], "scaled": [32, 212], "unit": "degF", "signal_unit": "degC"},
            25,
            "00FA",
        ),
    ],
)
def test_values_round_trip_through_registers(keys, value, words):
    tag = make_layout(**keys)
    assert tag.pack_raw(tag.point.codec.encode_value(value)) == bytes.fromhex(words)
    assert tag.point.codec.decode_raw(tag.unpack_raw(bytes.fromhex(words), 0)) == pytest.approx(
        value, rel=1e-7
    )


@pytest.mark.parametrize(
    ("type_name", "value"),
    [("int16", 40000), ("uint16", -1), ("float32", 1e39), ("float32", math.nan), ("int32", math.inf)],
)
def test_overflow_raises_instead_of_wrapping(type_name, value):
    with pytest.raises(ValueError, match="cannot hold"):
        make_layout(type=type_name).point.codec.encode_value(value)


def test_a_round_number_with_its_words_swapped_is_bad():
    tag = make_layout(type="float32")
    assert math.isnan(tag.point.codec.decode_raw(tag.unpack_raw(bytes.fromhex("0000 4248"), 0)))


def test_rounding_stays_inside_the_bounds():
    assert 0.0999999 < make_layout(type="float32").point.codec.quantize_value(0.1, 0, 0.1) <= 0.1
    reversed_scale = make_layout(type="int16", raw=[0, 10], scaled=[10, 0]).point.codec
    assert [reversed_scale.quantize_value(value, 2.4, 7.6) for value in (2.4, 5.2, 7.6)] == [3, 5, 7]


def test_tags_are_batched_into_few_requests():
    file = load_equipment("quadruple_tank.modbus")
    layouts = build_layouts(file, bind_tags(file, SignalSpec.from_scenario(load_scenario("quadruple_tank"))))
    reads = plan_blocks([entry for entry in layouts if not entry.point.is_written], file.max_gap, 125)
    assert [block[:3] for block in reads] == [("holding_register", 20, 2), ("input_register", 0, 12)]
    assert [
        block[1:3] for block in plan_blocks([entry for entry in layouts if entry.point.is_written], 0, 123)
    ] == [(0, 5)]
    consecutive_layouts = [make_layout(2 * index, type="float32") for index in range(100)]
    assert [block[1:3] for block in plan_blocks(consecutive_layouts, 0, 125)] == [(0, 124), (124, 76)]


def test_addresses_are_decimal(tmp_path):
    (tmp_path / "plc.yaml").write_text(
        "driver: modbus\nhost: 127.0.0.1\nsensors:\n  on: {input_register: 0020}\n"
    )
    assert load_equipment(tmp_path / "plc.yaml").sensors["on"].address == 20


INVALID_MODBUS_FILES = [
    ({"driver": "modbuss"}, "driver: .*did you mean 'modbus'"),
    ({"format": 2}, "format: expected 1"),
    ({"host": None}, "needs either `host`"),
    ({"host": "127.0.0.1:502"}, "with the port under `port`"),
    ({"baudrate": 9600}, "baudrate: does not go with `host`"),
    ({"host": None, "port": None, "serial": "COM1", "device_id": 0}, "0 writes to every device"),
    ({"url": "opc.tcp://127.0.0.1:1"}, "url: does not belong"),
    ({"sensors.ambient": None}, "sensors: needs ambient"),
    ({"sensors.level": "ns=2;s=Level"}, "a node does not belong"),
    ({"sensors.level.type": None}, "sensors.level.type: is required"),
    ({"sensors.level.coil": 1}, "needs exactly one of"),
    ({"sensors.level.order": "ACBD"}, "sensors.level.order: unknown byte order"),
    ({"sensors.level.raw": [0, 1]}, "go together"),
    ({"sensors.level.bit": 1}, "one bit cannot hold a float32"),
    (
        {"sensors.level.input_register": 1},
        "sensors.temperature: overlaps sensors.level, at input_register 1 to 2",
    ),
    ({"sensors.ambient.input_register": 0}, "overlaps sensors.level"),
    ({"sensors.level.input_register": 65535}, "runs past the last address"),
    ({"sensors.level": {"raw": [0, 100], "scaled": [0, 100], "unit": "mm"}}, "could never show its limits"),
    ({"setpoints.level": None}, "setpoints: needs level"),
    ({"setpoints.level.holding_registr": 3}, "setpoints.level.holding_registr: unknown key"),
    ({"setpoints.temperature": 60}, "60 is outside what was trained"),
    ({"setpoints.temperature": "12,5"}, "expected a number"),
    ({"actuators.pump.shed": None}, "needs `shed`"),
    ({"actuators.pump.shed": 11}, "outside the range"),
    ({"actuators.pump.readback": None}, "needs a `readback`"),
    (
        {"actuators.pump.readback.input_register": None, "actuators.pump.readback.holding_register": 0},
        "own register",
    ),
    ({"actuators.pump.holding_register": None, "actuators.pump.input_register": 30}, "cannot be written"),
    ({"actuators.heater.holding_register": 1}, "overlaps actuators.pump"),
    ({"actuators.heater.raw": [0, 40000]}, "a int16 cannot hold"),
    ({"actuators.pump.feedback": {"input_register": 30}}, "feedback.tolerance: is required"),
    ({"permissives.cascade.otherwise": None}, "otherwise: is required"),
    ({"handshake": "off"}, "expected `none`"),
    ({"handshake.echo": None}, "handshake.echo: is required"),
    ({"handshake.counter.bit": 0}, "needs 16 bits"),
    ({"handshake.timeout": "300 ms"}, "at least two periods, 400 ms"),
    ({"limits.level.trip": [0, 19]}, "limits.level.trip: may only tighten"),
    ({"limits.level.trip": [17, 19]}, "`operate` does not overlap `trip`"),
    ({"limits.level.range": [1, 2]}, "does not apply to level"),
    ({"limits.pump.range": [2, 8]}, "must include the safe value"),
    ({"limits.pump.max_rate": 3}, "may only lower"),
    ({"limits.levl.trip": [2, 3]}, "did you mean 'level'"),
]
INVALID_OPCUA_FILES = [
    ({"server_certificate": None}, "server_certificate: is required"),
    ({"password": "secret"}, "never kept in a file"),
    ({"url": "opc.tcp://me:secret@127.0.0.1:4840"}, "must not hold a login"),
    ({"url": "127.0.0.1:4840"}, "url: is required"),
    ({"security": "none", "username": "me"}, "could be read by anyone"),
    ({"certificate": "me.der"}, "go together"),
]


@pytest.mark.parametrize(
    ("base", "changes", "message"),
    [(fixtures.MODBUS, *case) for case in INVALID_MODBUS_FILES]
    + [(OPCUA, *case) for case in INVALID_OPCUA_FILES],
)
def test_invalid_file_is_reported_with_its_path_and_line(tmp_path, base, changes, message):
    def load_and_bind():
        file = fixtures.write_equipment_file(tmp_path, changes, base)
        build_layouts(
            file,
            bind_tags(file, apply_site_limits(SignalSpec.from_scenario(fixtures.create_scenario()), file)),
        )

    with pytest.raises(InputError, match=rf"equipment\.yaml:\d+: .*{message}") as caught:
        load_and_bind()
    assert "secret" not in str(caught.value)


def test_a_drive_may_not_shed_to_its_last_effort():
    file = load_equipment("gantry_crane.modbus")
    held = file.model_copy(
        update={"actuators": {"drive": file.actuators["drive"].model_copy(update={"shed": "hold"})}}
    )
    with pytest.raises(InputError, match="would keep the joint moving"):
        bind_tags(held, SignalSpec.from_scenario(load_scenario("gantry_crane")))


def test_fault_specifications_are_parsed():
    signals = {"sensor": ["level"]}
    fault = parse_fault("force  level -2.5 at 2 min for 500 ms", 7, signals, True)
    assert (fault.kind, fault.signal, fault.value, fault.start_s, fault.end_s) == (
        "force",
        "level",
        -2.5,
        120,
        120.5,
    )
    assert parse_fault("drop once", 7, signals, True).start_s == 7
    for text, message in {
        "frieze level": "did you mean 'freeze'",
        "bad levl": "did you mean 'level'",
        "force level": "expected `force SENSOR VALUE",
        "bad level once": "give a time",
        "drip": "only Modbus",
        "dead for ever": "expected a time",
    }.items():
        with pytest.raises(InputError, match=message):
            parse_fault(text, 0, signals, False)


def test_documented_examples_bind_to_their_scenario(tmp_path):
    blocks = re.findall(r"```yaml\n(.*?)```", (REPOSITORY_ROOT / "docs/equipment.md").read_text(), re.S)
    counts = []
    for block in blocks:
        (tmp_path / "example.yaml").write_text(block)
        counts.append(
            len(
                bind_tags(
                    load_equipment(tmp_path / "example.yaml"),
                    SignalSpec.from_scenario(load_scenario("quadruple_tank")),
                )
            )
        )
    assert counts == [11, 6]


def test_a_setpoint_may_be_a_bare_node_as_a_sensor_may():
    base = {
        "driver": "opcua",
        "url": "opc.tcp://127.0.0.1:4840",
        "security": "none",
        **fixtures.create_named_tags("ns=2;s="),
    }
    assert (
        fixtures.create_equipment_file({"setpoints.level": "ns=2;s=Wanted"}, base).setpoints["level"].node
        == "ns=2;s=Wanted"
    )
