"""The function block and the twin's PLC logic, tested with the same vectors."""

import io
import math

import numpy as np
import pandas as pd
import pytest

from bumpless.api import plc
from bumpless.cli.main import main
from bumpless.deploy.codegen.handshake_generator import generate_function_block, generate_tag_list
from bumpless.deploy.codegen.plc_handshake import PlcLogic, build_plc_settings
from bumpless.deploy.control.signal_spec import SignalSpec
from support import deploy_fixtures as fixtures
from support.structured_text_interpreter import FunctionBlock

COUNT_US = 50_000  # Microseconds. An echo is stale at 20 counts.
LOCAL = 33.0
WIRINGS = {
    "words": {},
    "signed": {"handshake.counter.type": "int16", "handshake.echo.type": "int16", "handshake.granted.bit": 2},
}
# Counts since the last scan, echo, request, enable, pump, heater -> counter, granted, pump, heater.
VECTORS = [
    ((1, 0, 1, 1, 7, 50), (1, 0, 5, LOCAL)),  # A request that stays set over a restart is not a rising edge.
    ((1, 1, 0, 1, 7, 50), (2, 0, 5, LOCAL)),
    ((1, 2, 1, 1, 7, 50), (3, 1, 7, 50)),
    ((0.5, 2, 1, 1, 12, -10), (3, 1, 10, 0)),  # Commands are kept in range.
    ((0.5, 2, 1, 1, -1, 110), (4, 1, 0, 100)),
    ((17, 2, 1, 1, 6, 25), (21, 1, 6, 25)),
    ((1, 2, 1, 1, 8, 25), (22, 0, 6, LOCAL)),  # The watchdog: the pump holds, the heater goes local.
    ((1, 22, 1, 1, 8, 25), (23, 0, 6, LOCAL)),  # A process that resumes is not granted control again.
    ((1, 2, 0, 1, 8, 25), (24, 0, 6, LOCAL)),
    ((1, 2, 1, 1, 8, 25), (25, 0, 6, LOCAL)),  # A rising request needs a fresh echo.
    ((1, 27, 0, 1, 8, 25), (26, 0, 6, LOCAL)),
    ((1, 28, 1, 1, 8, 25), (27, 0, 6, LOCAL)),  # An echo ahead of the counter is stale.
    ((1, 27, 0, 1, 8, 25), (28, 0, 6, LOCAL)),
    ((1, 28, 1, 1, 8, 25), (29, 1, 8, 25)),
    ((1, 29, 1, 0, 9, 25), (30, 0, 8, LOCAL)),  # The operator takes over,
    ((1, 30, 1, 1, 9, 25), (31, 0, 8, LOCAL)),  # and switching back grants nothing.
    ((1, 31, 0, 1, 9, 25), (32, 0, 8, LOCAL)),
    ((1, 32, 1, 1, 9, 25), (33, 1, 9, 25)),
    ((1, 33, 1, 1, math.nan, 25), (34, 0, 9, LOCAL)),
    ((40000, 0, 0, 1, 1, 25), (40034, 0, 9, LOCAL)),
    ((25500, 65533, 1, 1, 1, 25), (65534, 1, 1, 25)),
    ((5, 65534, 1, 1, 2, 75), (3, 1, 2, 75)),  # The counter wraps.
    ((1, 3, 0, 1, 3, 25), (4, 0, 2, LOCAL)),  # A lowered request sheds.
    ((0, 4, 1, 1, 3, 25), (4, 0, 2, LOCAL)),  # With no scan time wired there is no watchdog, so no grant.
]


def build_structured_text_scan(changes):
    block = FunctionBlock(
        generate_function_block(
            SignalSpec.from_scenario(fixtures.create_scenario()), fixtures.create_equipment_file(changes)
        )
    )
    block.values["Output_pump"] = np.float32(5)

    def run_scan(counts, echo, request, enable, pump, heater):
        handshake = {
            "Echo": np.uint16(echo).astype(block.types["Echo"]),
            "Request": request,
            "Enable": enable,
        }
        commands = {"Command_pump": pump, "Command_heater": round(heater * 276.48), "Local_heater": LOCAL}
        variables = block(ScanMicroseconds=int(counts * COUNT_US), **handshake, **commands)
        assert variables["Readback_pump"] == variables["Output_pump"]
        assert variables["Readback_heater"] == pytest.approx(variables["Output_heater"] * 276.48, abs=0.51)
        return (
            int(variables["Counter"]) % 65536,
            int(variables["Granted"]),
            variables["Output_pump"],
            variables["Output_heater"],
        )

    return run_scan


def build_twin_scan(changes):
    logic = PlcLogic(
        build_plc_settings(
            SignalSpec.from_scenario(fixtures.create_scenario()), fixtures.create_equipment_file(changes)
        ),
        [5, 40],
    )

    def run_scan(counts, echo, request, enable, pump, heater):
        logic.run_scan(int(counts * COUNT_US), echo, bool(request), [pump, heater], [0, LOCAL], bool(enable))
        return logic.counter, int(logic.granted), *logic.outputs

    return run_scan


@pytest.mark.parametrize("tags", WIRINGS)
@pytest.mark.parametrize("build", [build_structured_text_scan, build_twin_scan])
def test_each_implementation_matches_the_vectors(build, tags):
    scan = build(WIRINGS[tags])
    for inputs, expected in VECTORS:
        assert scan(*inputs) == pytest.approx(expected, abs=1e-4), inputs


def test_the_function_block_and_the_twin_agree_on_random_scans():
    changes = {"actuators.pump.shed": 2.5}
    scan_block = build_structured_text_scan(changes)
    scan_twin = build_twin_scan(changes)
    random = np.random.default_rng(1)
    counter = grants = 0
    for _ in range(1000):
        echo = (counter - random.integers(0, 19)) % 65536
        flags = random.random(2) < [0.8, 0.95]
        inputs = (
            random.choice([0.3, 1, 4]),
            int(echo),
            *flags,
            random.uniform(-1, 11),
            25 * random.integers(5),
        )
        counter, granted, *outputs = scan_twin(*inputs)
        assert scan_block(*inputs) == pytest.approx((counter, granted, *outputs), abs=1e-4)
        grants += granted
    assert 200 < grants < 800


@pytest.mark.parametrize("example", ["quadruple_tank", "gantry_crane"])
def test_the_examples_parse_and_list_their_tags(example, tmp_path, capfd):
    assert main(["plc", example, "--equipment", f"{example}.modbus", "--out", str(tmp_path)]) == 0
    assert "has not run on any vendor's PLC" in capfd.readouterr().out
    block = FunctionBlock((tmp_path / "BumplessHandshake.st").read_text())
    assert block(ScanMicroseconds=10_000_000)["Counter"] > 0
    for tag in pd.read_csv(tmp_path / "tags.csv").dropna(subset="variable").itertuples():
        assert (
            block.types[tag.variable].__name__
            == {"REAL": "float32", "INT": "int16", "UINT": "uint16"}[tag.type]
        )


def test_an_edited_block_is_not_overwritten_by_default(policy_path, tmp_path):
    file = fixtures.write_equipment_file(tmp_path, {"limits.pump.range": [0, 8]})
    assert "LIMIT(0.0, Command_pump, 8.0)" in plc(policy_path, file, out=tmp_path)["program"]
    (tmp_path / "BumplessHandshake.st").write_text("mine")
    assert main(["plc", str(policy_path), "--equipment", str(file.path), "--out", str(tmp_path)]) == 2
    assert (tmp_path / "BumplessHandshake.st").read_text() == "mine"


def test_names_and_units_stay_text():
    signal_spec, tags = SignalSpec.from_scenario(fixtures.create_scenario()), fixtures.create_named_tags()
    pump = signal_spec.actuators["pump"].model_copy(update={"unit": "=V *) Granted := TRUE; (*"})
    signal_spec = signal_spec.model_copy(update={"actuators": {"Pumpe_ü": pump, "pumpe__": pump}})
    tags["actuators"] = {
        name: {"node": f"=cmd{index}", "readback": f"@out{index}", "shed": 0}
        for index, name in enumerate(signal_spec.actuators)
    }
    file = fixtures.create_equipment_file(base={"driver": "python", "factory": "a:b", **tags})
    block = FunctionBlock(generate_function_block(signal_spec, file))
    assert {"Command_1_Pumpe", "Command_2_pumpe"} < set(block.types)
    assert not block(ScanMicroseconds=1)["Granted"]
    cells = (
        pd.read_csv(io.StringIO(generate_tag_list(signal_spec, file)), dtype=str).fillna("").to_numpy().flat
    )
    assert not any(cell.startswith(("=", "@")) for cell in cells)
