"""Inputs that grow with `scale`. Scale 10 has 50 states, 20 actuators, 500 tags and a million log rows."""

import numpy as np
import pandas as pd
import yaml
from scipy.signal import lfilter

SCALES = {"small": 1, "large": 10}
FIT_SCENARIO = {
    "period": 1,
    "parameters": {"gain": {"value": 1, "fit": [0.1, 10]}, "tau": {"value": 10, "fit": [1, 100]}},
    "plant": {"states": {"x": {"start": 10}}, "rates": {"x": "(gain * u - x) / tau"}},
    "actuators": {"u": {"range": [0, 10], "safe": 0}},
    "sensors": {"y": {"reads": "x", "range": [0, 25]}},
}


def write_yaml(path, data):
    path.write_text(yaml.safe_dump(data, sort_keys=False))
    return path


def build_scenario(scale):
    """A ring of first-order lags. Each actuator drives one, whose sensor has a goal."""
    state_count, actuator_count = 5 * scale, 2 * scale
    actuator_by_state = {5 * (i // 2) + 2 * (i % 2): i for i in range(actuator_count)}
    inflows = [
        f"u{actuator_by_state[i]}" if i in actuator_by_state else f"x{i - 1}" for i in range(state_count)
    ]
    extra_sensor_count = 50 * scale - 4 * actuator_count - 4  # An actuator has 4 tags, as has the handshake.
    measured_states = [*actuator_by_state, *(i % state_count for i in range(extra_sensor_count))]
    return {
        "period": 1,
        "episode": 60,
        "parameters": {"tau": {"value": 4, "vary": "20%"}},
        "plant": {
            "states": {f"x{i}": {"start": [4, 6]} for i in range(state_count)},
            "rates": {
                f"x{i}": f"(0.9 * {inflows[i]} + 0.1 * x{(i + 1) % state_count} - x{i}) / tau"
                for i in range(state_count)
            },
        },
        "actuators": {f"u{i}": {"range": [0, 10], "start": 5, "safe": 0} for i in range(actuator_count)},
        "sensors": {
            f"y{i}": {"reads": f"x{state_index}", "range": [0, 10], "noise": 0.01}
            for i, state_index in enumerate(measured_states)
        },
        "goals": {f"y{i}": {"setpoint": [4, 6], "tolerance": 0.1} for i in range(actuator_count)},
        "baseline": {
            "type": "pid",
            "retune": False,
            "loops": {
                f"u{i}": {"goal": f"y{i}", "gain": 0.5, "integral_time": 4} for i in range(actuator_count)
            },
        },
        "training": {"effort": 0.001, "polish": False},
    }


def build_modbus_equipment(scenario, port):
    input_addresses, holding_addresses = iter(range(0, 9000, 2)), iter(range(0, 9000, 2))

    def allocate_input():
        return {"input_register": next(input_addresses), "type": "float32"}

    def allocate_output():
        return {"holding_register": next(holding_addresses), "type": "float32"}

    return {
        "driver": "modbus",
        "host": "127.0.0.1",
        "port": port,
        "sensors": {name: allocate_input() for name in scenario["sensors"]},
        "setpoints": {name: allocate_input() for name in scenario["goals"]},
        "actuators": {
            name: allocate_output() | {"readback": allocate_input(), "shed": "hold"}
            for name in scenario["actuators"]
        },
        "handshake": {
            **{name: {"input_register": next(input_addresses)} for name in ("counter", "granted")},
            **{name: {"holding_register": next(holding_addresses)} for name in ("echo", "request")},
            "timeout": 5,
        },
    }


def build_urdf(scale):
    """A chain of 2.5 * `scale` hinges, which has as many states as the scenario."""
    inertial = '<mass value="1"/><origin xyz="0 0 -0.1"/>'
    inertial += '<inertia ixx=".01" iyy=".01" izz=".01" ixy="0" ixz="0" iyz="0"/>'
    links = [
        f'<link name="l{i + 1}"><inertial>{inertial}</inertial></link><joint name="j{i}" type="revolute">'
        f'<parent link="l{i}"/><child link="l{i + 1}"/><origin xyz="0 0 -0.2"/><axis xyz="0 1 0"/>'
        '<limit lower="-2" upper="2" effort="500" velocity="3"/></joint>'
        for i in range(5 * scale // 2)
    ]
    return f'<robot name="chain"><link name="l0"/>{"".join(links)}</robot>'


def write_log(path, scale):
    """A log of FIT_SCENARIO with `gain` 2 and `tau` 20 s."""
    random, row_count, pole = np.random.default_rng(0), 100_000 * scale, np.exp(-1 / 20)
    u = np.repeat(random.uniform(2, 8, row_count // 100), 100)
    y = 10 + lfilter([0, 2 * (1 - pole)], [1, -pole], u - 5) + random.normal(0, 0.02, row_count)
    pd.DataFrame({"time": np.arange(row_count), "u": u, "y": y}).round(4).to_csv(path, index=False)
    return path
