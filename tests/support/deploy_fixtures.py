"""A small plant, its equipment file and a fixed policy, so that the deploy tests need no training."""

import sys
from pathlib import Path

import numpy as np
import yaml
from onnx import TensorProto, helper, numpy_helper

from bumpless.deploy.control.controller import Controller
from bumpless.deploy.control.signal_spec import SignalSpec
from bumpless.deploy.policy_file import attach_manifest
from bumpless.deploy.safety.manifest import INPUT_NAMES, OUTPUT_NAMES, Manifest, ReferenceVectors
from bumpless.plant.equipment import EquipmentFile, load_equipment
from bumpless.plant.parsing.base_model import Document
from bumpless.plant.scenario.loader import build_scenario

BUMPLESS = str(Path(sys.executable).with_name("bumpless"))
PERIOD, WATCHDOG = 0.2, 1.0
SCAN = PERIOD / 4
GAIN = 0.02

# At rest with the pump at 5 and the heater at 40. Only the policy uses `ambient`.
SCENARIO = {
    "name": "bench",
    "period": PERIOD,
    "episode": 20,
    "plant": {
        "states": {"h": {"start": 10}, "warmth": {"start": 40}},
        "rates": {"h": "2 * pump - h", "warmth": "heater - warmth"},
    },
    "actuators": {
        "pump": {"unit": "V", "range": [0, 10], "start": 5, "safe": 1, "max_rate": 2, "delay": [0, 0.1]},
        "heater": {"unit": "%", "range": [0, 100], "start": 40, "safe": 0, "max_rate": 25, "delay": [0, 0.1]},
    },
    "sensors": {
        "level": {"reads": "h", "unit": "cm", "range": [0, 20], "noise": 0.002},
        "temperature": {"reads": "warmth", "unit": "degC", "range": [0, 100], "noise": 0.01},
        "ambient": {"reads": "20", "unit": "degC", "range": [0, 50]},
    },
    "goals": {
        "level": {"setpoint": [11, 13], "tolerance": 0.1},
        "temperature": {"setpoint": [45, 55], "tolerance": 1},
    },
    "limits": {"level": {"operate": [4, 16], "trip": [1, 19]}},
}
MODBUS = {
    "driver": "modbus",
    "host": "127.0.0.1",
    "port": 5020,
    "sensors": {
        "level": {"input_register": 0, "type": "float32"},
        "temperature": {
            "input_register": 2,
            "type": "int16",
            "raw": [0, 10000],
            "scaled": [32, 212],
            "unit": "degF",
        },
        "ambient": {"input_register": 3, "type": "float32", "order": "CDAB"},
    },
    "setpoints": {"level": {"holding_register": 20, "type": "float32"}, "temperature": 50},
    "actuators": {
        "pump": {"holding_register": 0, "type": "float32", "readback": {"input_register": 5}, "shed": "hold"},
        "heater": {
            "holding_register": 2,
            "type": "int16",
            "raw": [0, 27648],
            "scaled": [0, 100],
            "shed": "local",
            "readback": {"input_register": 7},
        },
    },
    "permissives": {
        "no_stop": {"discrete_input": 0, "value": True, "otherwise": "trip"},
        "cascade": {"input_register": 8, "bit": 3, "value": 1, "otherwise": "shadow"},
    },
    "handshake": {
        "counter": {"input_register": 10},
        "granted": {"input_register": 11},
        "echo": {"holding_register": 3},
        "request": {"holding_register": 4},
        "timeout": WATCHDOG,
    },
}
FALLBACK = {
    "type": "expression",
    "commands": {"pump": "level.setpoint / 2 + 0.3 * level.error", "heater": "45"},
}


def create_named_tags(prefix=""):
    """The same wiring for a driver that addresses tags by name."""

    def create_tag(name, **settings):
        return {"node": prefix + name, **settings}

    scaling = {"type": "int16", "raw": [0, 27648], "scaled": [0, 100]}
    return {
        "sensors": {
            "level": create_tag("Level"),
            "temperature": create_tag("Temperature", type="float64"),
            "ambient": create_tag("Ambient"),
        },
        "setpoints": {"level": 12, "temperature": 50},
        "actuators": {
            "pump": create_tag("Pump", readback=create_tag("PumpOut"), shed="hold"),
            "heater": create_tag("Heater", readback=create_tag("HeaterOut"), shed="local", **scaling),
        },
        "handshake": {
            **{name: create_tag(name.title()) for name in ("counter", "granted", "echo", "request")},
            "timeout": WATCHDOG,
        },
    }


def create_document(data, changes=None, path=Path("file.yaml")):
    return Document(path, data).apply_changes(changes or {})


def create_scenario(changes=None):
    return build_scenario(create_document(SCENARIO, changes))


def create_equipment_file(changes=None, base=MODBUS):
    return EquipmentFile.from_document(create_document(base, changes))


def write_yaml(path, data, changes=None):
    path.write_text(yaml.safe_dump(create_document(data, changes).data, sort_keys=False))
    return path


def write_equipment_file(directory, changes=None, base=MODBUS):
    return load_equipment(write_yaml(directory / "equipment.yaml", base, changes))


def create_manifest(changes=None, **fields):
    verdict = {"accepted": True, "reasons": [], "cost": {}, "episodes": 1000, "digest": ""}
    defaults = {
        "name": "bench",
        "algorithm": "ppo",
        "authority": {},
        "baseline": FALLBACK,
        "fallback": FALLBACK,
    }
    signal_spec = SignalSpec.from_scenario(create_scenario(changes)).model_dump(mode="json")
    return Manifest.model_validate({**signal_spec, **defaults, "verdict": verdict, **fields})


class IntegratorPolicy:
    """The policy in NumPy. Its memory counts its steps, and it starts from the applied command."""

    memory_size = 1

    def __init__(self, command_override=None):
        self.command_override, self.input_history = command_override, []

    def __call__(self, measured, setpoint, applied, authority, memory):
        self.input_history.append((measured.copy(), setpoint.copy(), applied.copy(), memory.copy()))
        command = applied + np.minimum(memory, 1) * np.float32(GAIN) * (setpoint[:, :2] - measured[:, :2])
        return self.command_override(command) if self.command_override else command, command, memory + 1


def create_graph(gain=GAIN):
    """The same policy in ONNX."""

    def create_value_infos(names, widths):
        pairs = zip(names, widths, strict=True)
        return [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", size]) for name, size in pairs
        ]

    nodes = [
        ("MatMul", ["measured", "selector"], "goals"),
        ("Sub", ["setpoint", "goals"], "error"),
        ("Min", ["memory", "one"], "started"),
        ("Mul", ["started", "gain"], "active_gain"),
        ("Mul", ["active_gain", "error"], "move"),
        ("Add", ["applied", "move"], "command"),
        ("Identity", ["command"], "baseline"),
        ("Add", ["memory", "one"], "next_memory"),
    ]
    constants = {"selector": np.eye(3, 2), "one": 1, "gain": gain}
    graph = helper.make_graph(
        [helper.make_node(operator, inputs, [output]) for operator, inputs, output in nodes],
        "integrator",
        create_value_infos(INPUT_NAMES, (3, 2, 2, 1, 1)),
        create_value_infos(OUTPUT_NAMES, (2, 2, 1)),
        [numpy_helper.from_array(np.array(value, np.float32), name) for name, value in constants.items()],
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10
    ).SerializeToString()


def add_reference_vectors(manifest):
    rows = {"measured": [[10, 40, 20], [10.5, 41, 20], [11, 43, 20]], "setpoint": [[12, 50]] * 3}
    rows["applied"] = [[5, 40], [5, 40], [5.1, 41]]
    commands = {}
    for name, step in (("policy", IntegratorPolicy()), ("fallback", Controller(manifest, manifest.fallback))):
        memory, commands[name] = np.zeros((1, step.memory_size), np.float32), []
        for inputs in zip(*rows.values(), strict=True):
            command, _, memory = step(*(np.array([row], np.float32) for row in (*inputs, [1])), memory)
            commands[name].append(command[0].tolist())
    return manifest.model_copy(update={"test_vectors": ReferenceVectors(**rows, **commands)})


def create_policy_bytes(changes=None, **fields):
    return attach_manifest(create_graph(), add_reference_vectors(create_manifest(changes, **fields)))
