"""Limits, setpoints, resolution and units are validated from the scenario to the tag before any write."""

import math

import numpy as np
import pytest

from bumpless.deploy.codegen.plc_handshake import build_plc_settings
from bumpless.deploy.drivers.codec import TagCodec
from bumpless.deploy.drivers.tag_binding import resolve_constant_setpoints
from bumpless.deploy.drivers.tag_equipment import TagEquipment
from bumpless.deploy.safety.site_limits import apply_site_limits
from bumpless.plant.errors import InputError
from bumpless.plant.tags import Tag
from bumpless.sims.twin.twin import Twin
from support import deploy_fixtures as fixtures
from support.loop_harness import InProcessTransport

VOLUME = {"derived.volume": "3 * level"}
ANGLE = {"unit": "deg", "range": [0, 360], "wraps": True}
FAHRENHEIT_HEATER = {"actuators.heater.unit": "degF", "actuators.heater.scaled": [32, 212]}


def make_integer_tag(step, maximum=20):
    return {"type": "uint16", "raw": [0, round(maximum / step)], "scaled": [0, maximum]}


def connect_equipment(tags=None, scenario=None, manifest=None):
    """Return the equipment, connected to a twin, and the twin."""
    changes = {}
    for path, value in (tags or {}).items():  # A section with a `type` would replace the tag and its address.
        changes |= (
            {f"{path}.{key}": item for key, item in value.items()} if type(value) is dict else {path: value}
        )
    file = fixtures.create_equipment_file(changes)
    manifest = apply_site_limits(manifest or fixtures.create_manifest(scenario), file)
    twin = Twin(fixtures.create_scenario(scenario), file, lambda _: None)
    equipment = TagEquipment(file, manifest, InProcessTransport(twin))
    equipment.connect()
    return equipment, twin


def replace_sensor(manifest, name, **fields):
    sensors = manifest.sensors | {name: manifest.sensors[name].model_copy(update=fields)}
    return manifest.model_copy(update={"sensors": sensors})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sensors.level.range": [0, 18]}, r"limits.level.trip: level spans \[0, 18\]"),
        ({"sensors.level.range": [2, 20]}, "limits.level.trip: .* could never show"),
        ({"limits.ambient.operate": [5, 60]}, "limits.ambient.operate: .* could never show"),
        (VOLUME | {"limits.volume.trip": [3, 61]}, r"limits.volume.trip: volume spans \[0, 60\]"),
        ({"sensors.temperature.range": [0, 54]}, "goals.temperature.setpoint: .* its sensor's range"),
        (
            {"sensors.ambient": {"unit": "", "range": [0, 360], "wraps": True}},
            "wraps: needs the angle's `unit`",
        ),
        (
            {"sensors.ambient": {"unit": "", "range": [0, 1], "wraps": True}},
            "wraps: needs the angle's `unit`",
        ),
        ({"derived.bearing": {"value": "ambient", "wraps": True}}, "wraps: needs the angle's `unit`"),
        ({"sensors.ambient": ANGLE | {"unit": "rad"}}, "range: covers 57.3 turns"),
        ({"sensors.ambient": ANGLE, "limits.ambient.trip": [-10, 350]}, "covers a whole turn"),
    ],
)
def test_scenario_with_unobservable_limit_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        fixtures.create_scenario(changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"limits.level.trip": [0, 20]},
        VOLUME | {"limits.volume.trip": [0, 59.9]},
        {"derived.height": "cos(level)", "limits.height.trip": [0.5, 2]},
        {"sensors.ambient": ANGLE, "limits.ambient.trip": [-40, 40]},
        {"sensors.ambient": {"unit": "", "range": [-3.14, 3.14], "wraps": True}},
    ],
)
def test_observable_limit_is_accepted(changes):
    assert connect_equipment(scenario=changes)[0].read(1).measured[0] == pytest.approx(10, abs=0.02)


@pytest.mark.parametrize(
    ("tags", "scenario", "message"),
    [
        ({"sensors.level": {"type": "int16", "raw": [0, 65535], "scaled": [0, 20]}}, {}, "show its limits"),
        ({"sensors.level": {"type": "int16", "unit": "um"}}, {}, r"spans \[0, 3.2767\]"),
        ({"sensors.level": {"type": "uint16", "raw": [-9000, 9000], "scaled": [0, 20]}}, {}, "its limits"),
        ({"sensors.level": make_integer_tag(0.001, 19)}, {}, "show its limits"),
        (
            {"sensors.ambient": make_integer_tag(0.001, 30)},
            {"derived.excess": "temperature - ambient", "limits.excess.trip": [-40, 60]},
            r"excess spans \[-30, 100\]",
        ),
        ({"sensors.temperature.scaled": [32, 120]}, {}, r"show its setpoints \[50, 50\]"),
        ({"setpoints.level": make_integer_tag(0.01, 10)}, {}, "holds no setpoint"),
        ({"actuators.pump.readback": make_integer_tag(0.01, 8)}, {}, "never show every command"),
        (
            {"actuators.pump.feedback": {"input_register": 30, "unit": "mV", "tolerance": 200, "within": 1}},
            {},
            "could never be exceeded",
        ),
        ({"setpoints.level": 13, "limits.level.trip": [1, 12.8]}, {}, "13 is outside its limits"),
        ({"limits.temperature.operate": [10, 49]}, {}, "50 is outside its limits"),
        ({"limits.level.operate": [4, 10]}, {}, "excludes every setpoint"),
        ({"limits.ambient.trip": [5, 60]}, {}, "limits.ambient.trip: .* could never show"),
        ({"limits.ambient.trip": [0, 400]}, {"sensors.ambient": ANGLE}, "covers a whole turn"),
        ({}, {"sensors.temperature.unit": ""}, "cannot convert degF: temperature has no `unit`"),
        ({"sensors.temperature.unit": "delta_degF"}, {}, "unit: .* temperature difference"),
        ({"sensors.level": make_integer_tag(0.025)}, {}, "resolution is 0.025 cm, .* at most 0.02 cm"),
        ({"sensors.ambient": {"type": "int16"}}, {}, "resolution is 1 degC"),
        (
            {"sensors.ambient": make_integer_tag(0.05, 50)},
            {"derived.heat": "10 * ambient", "goals.heat": {"setpoint": 200, "tolerance": 1}},
            "sensors.ambient: .* at most 0.02 degC",
        ),
        ({"setpoints.level": {"type": "int16"}}, {}, "setpoints.level: the tag's resolution is 1 cm"),
        ({"actuators.pump": make_integer_tag(0.25, 10)}, {}, "pump: the tag's resolution is 0.25 V"),
        ({"actuators.pump.readback.type": "int16"}, {}, "readback: the tag's resolution is 1 V"),
    ],
)
def test_installation_with_broken_signal_chain_is_refused(tags, scenario, message):
    with pytest.raises(InputError, match=message):
        connect_equipment(tags, scenario)


@pytest.mark.parametrize(
    ("tags", "scenario"),
    [
        ({"sensors.level": make_integer_tag(0.02)}, {}),
        ({"sensors.level": make_integer_tag(0.5)}, {"sensors.level.resolution": 0.5}),
        ({"sensors.level": make_integer_tag(0.1)}, {"sensors.level.noise": 0.04}),
        ({"sensors.ambient": make_integer_tag(0.1, 50)}, {}),
        ({"setpoints.level": make_integer_tag(0.1)}, {}),
        ({"actuators.pump": make_integer_tag(0.25, 10)}, {"actuators.pump.resolution": 0.25}),
    ],
)
def test_tag_as_fine_as_the_training_is_accepted(tags, scenario):
    assert connect_equipment(tags, scenario)[0].read(1).measured[0] == pytest.approx(10, abs=0.2)


def test_policy_file_without_recorded_noise_is_checked_against_the_tolerance():
    manifest = replace_sensor(fixtures.create_manifest(), "level", noise=None, resolution=None)
    connect_equipment({"sensors.level": make_integer_tag(0.1)}, manifest=manifest)
    with pytest.raises(InputError, match=r"at most 0\.1 cm"):
        connect_equipment({"sensors.level": make_integer_tag(0.125)}, manifest=manifest)


@pytest.mark.parametrize(
    ("fields", "message"), [({"range": (0, 18)}, "could never show"), ({"turn": math.tau}, "wraps level")]
)
def test_stored_policy_is_checked_as_a_scenario_is(fields, message):
    with pytest.raises(InputError, match=message):
        resolve_constant_setpoints(
            fixtures.create_equipment_file(base={"driver": "simulated"}),
            replace_sensor(fixtures.create_manifest(), "level", **fields),
        )


def test_setpoint_span_ends_at_the_installed_limit():
    manifest = apply_site_limits(
        fixtures.create_manifest(), fixtures.create_equipment_file({"limits.level.trip": [1, 12.5]})
    )
    assert manifest.get_setpoint_span("level") == pytest.approx((10.98, 12.5))


def test_constant_setpoint_has_no_speed():
    manifest = fixtures.create_manifest({"goals.level.profile": {"max_speed": 1, "max_acceleration": 1}})
    file = fixtures.create_equipment_file(
        {"setpoints": {"level": 12, "level.speed": 0.5}}, {"driver": "simulated"}
    )
    with pytest.raises(InputError, match=r"must be 0, not 0\.5"):
        resolve_constant_setpoints(file, manifest)


@pytest.mark.parametrize(
    ("type_name", "raw", "valid", "invalid"),
    [
        ("int16", [0, 27648], [-20, 0, 27648, 28000], [32767, -32768, -4864]),
        ("int16", [0, 32000], [32000, 32766], [32767]),
        ("uint16", [0, 65535], [0, 65535], []),
        ("uint16", [4000, 20000], [3800, 20500], [0, 3600, 21000, 65535]),
        ("float32", [4, 20], [3.8, 20.5], [0, 3.6, 21]),
    ],
)
def test_failure_code_outside_raw_is_a_bad_reading(type_name, raw, valid, invalid):
    codec = TagCodec(Tag.model_validate({"node": "x", "raw": raw, "scaled": [0, 100]}), type_name)
    expected = [100 * (value - raw[0]) / (raw[1] - raw[0]) for value in valid] + [math.nan] * len(invalid)
    assert list(map(codec.decode_reading, valid + invalid)) == pytest.approx(expected, nan_ok=True)


def test_broken_wire_code_inside_the_sensor_range_reads_as_nan():
    equipment, twin = connect_equipment(
        {"sensors.ambient": {"type": "int16", "raw": [0, 27648], "scaled": [0, 30]}}
    )
    twin.tags["sensor.ambient"] = 32767  # This scales to 35.6, inside the range of 0 to 50.
    assert math.isnan(equipment.read(1).measured[2])


@pytest.mark.parametrize(
    ("shed", "expected"), [("68 degF", 20), ("20 degC", 20), ("32°F", 0), ("373.15 K", 100)]
)
def test_shed_is_converted_from_its_unit(shed, expected):
    file = fixtures.create_equipment_file(FAHRENHEIT_HEATER | {"actuators.heater.shed": shed})
    settings = build_plc_settings(fixtures.create_manifest({"actuators.heater.unit": "degC"}), file)
    assert settings.shed[1] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("shed", "message"),
    [(68, "write `68 degF` or `68 degC`"), ("5 bar", "different things"), ("213 degF", "outside the range")],
)
def test_ambiguous_shed_is_refused(shed, message):
    with pytest.raises(InputError, match=message):
        connect_equipment(
            FAHRENHEIT_HEATER | {"actuators.heater.shed": shed}, {"actuators.heater.unit": "degC"}
        )


def test_twin_drifts_and_freezes_sensors():
    equipment, twin = connect_equipment(scenario={"plant.states.h.start": 5})
    twin.inject_fault("noisy_freeze level")
    twin.inject_fault("drift ambient -0.25 at 2 s")
    readings = []
    for scan in range(1, 201):
        twin.run_until(scan * fixtures.SCAN)
        readings.append(equipment.read(1).measured)
    level, _, ambient = np.array(readings).T
    assert twin.plant_batch.truth[0, 0] - level.mean() > 4
    assert level.std() == pytest.approx(0.002, rel=0.2)
    assert ambient[[38, -1]] == pytest.approx([20, 18])
