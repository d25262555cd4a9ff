"""The plants and the inputs of the stored reference trajectories. Changing them invalidates that file."""

import numpy as np

SEED, EPISODE_COUNT, PERIOD_COUNT, ROW_STRIDE = 7, 3, 30, 5
RESET_MASK = np.array([True, False, True])  # Applied between the two runs of `PERIOD_COUNT` periods.
TRACE_NAMES = ("measured", "setpoint", "command", "truth", "error", "opening_error", "changed")
# Gain, delay in seconds, parameter and its value.
PERTURBATIONS = [(1.0, 0.0, "", 0.0), (1.6, 0.0, "", 0.0), (0.7, 1.3, "", 0.0), (1.0, 0.0, "gain", 3.0)]
PIVOT = np.array([3.0])

_ACTUATOR_DELAY = {"actuators.u.delay": [0.2, 2.7], "actuators.u.lag": [0.3, 1]}
_ACTUATOR_ERRORS = {
    "actuators.u.noise": 0.02,
    "actuators.u.bias": [-0.1, 0.1],
    "actuators.u.resolution": 0.05,
}
_SENSOR_DELAY = {"sensors.y.delay": [0.2, 1.7], "sensors.y.lag": [0.3, 1]}
_SENSOR_ERRORS = {"sensors.y.noise": [0.02, 0.1], "sensors.y.bias": [-0.2, 0.2], "sensors.y.resolution": 0.1}
_STICTION = {"actuators.u.stiction": [0.1, 0.4]}
_BACKLASH = {"actuators.u.backlash": [0.1, 0.4], "actuators.u.deadband": [0.02, 0.1]}
_PLC_LOOP = {
    "plant.loops.valve": {
        "measures": "flow",
        "setpoint": "u",
        "gain": 0.5,
        "integral_time": 2,
        "range": [0, 12],
        "start": 2.5,
        "delay": [0.1, 0.6],
        "lag": [0.2, 0.5],
        "stiction": [0.05, 0.2],
        "resolution": 0.01,
    },
    "plant.states.flow": 2.5,
    "plant.rates.flow": "valve - flow",
    "plant.rates.x": "(gain * flow - x) / tau",
}
_LOAD = {"disturbances.load": {"range": [0, 2], "changes_every": 7}}
_LOADED = _LOAD | {"plant.rates.x": "(gain * u - x - load) / tau"}
_TRANSPORT_DELAY = {"parameters.transit": {"value": 2.3, "vary": "30%"}}
_PROFILE = {"goals.y.setpoint": {"between": [4, 12], "max_speed": 0.5, "max_acceleration": 0.1}}
_STORES = {"costs.energy": "0.5 * u", "stores.heat": "3 * x", "actuators.u.move_cost": 4}
_LIMITS = {"limits.y": {"operate": [3.5, 12.5], "trip": [3, 13]}}
# The plants with a large `gain` diverge.
_DIVERGENCE = {"plant.states.z": 1, "plant.rates.z": "where(gain > 2.2, 0.07 * z * z, -z)"}

# Changes to `plant_fixtures.LAG`.
SMALL_PLANTS = {
    "actuator_delay_and_lag": _ACTUATOR_DELAY,
    "actuator_errors": _ACTUATOR_ERRORS,
    "sensor_delay_and_lag": _SENSOR_DELAY,
    "sensor_errors": _SENSOR_ERRORS,
    "stiction": _STICTION,
    "backlash_and_deadband": _BACKLASH,
    "constant_transport_delay": _TRANSPORT_DELAY | {"plant.rates.x": "(gain * delay(u, transit) - x) / tau"},
    "state_dependent_transport_delay": {"plant.rates.x": "(gain * delay(u, 12 / (1 + x)) - x) / tau"},
    "plc_loop": _PLC_LOOP,
    "profile": _PROFILE,
    "series": _LOADED
    | {
        "series": "series.csv",
        "disturbances.load": {"column": "load", "interpolate": True},
        "goals.y": {"setpoint": None, "changes_every": None, "column": "target"},
    },
    "stores_and_limits": _STORES | _LIMITS,
    "wrapped_angle": {
        "sensors.y": {"reads": "60 * x", "unit": "deg", "range": [-180, 180], "wraps": True},
        "goals.y": {"setpoint": [-180, 180], "tolerance": 5},
    },
    "divergence": _DIVERGENCE | _STORES,
    "steady_start": _LOADED | {"plant.start": "steady"},
    "balanced_start": _LOADED | {"plant.start": "balanced"},
    "recurrent_network": _SENSOR_ERRORS | {"training.algorithm": "recurrent_ppo"},
    "perturbed": _LOADED | _ACTUATOR_DELAY | _SENSOR_ERRORS | {"plant.start": "steady"},
    "all_instruments": {**_ACTUATOR_DELAY, **_ACTUATOR_ERRORS, **_SENSOR_DELAY, **_SENSOR_ERRORS}
    | {**_STICTION, **_BACKLASH, **_PROFILE, **_STORES, **_LIMITS, **_DIVERGENCE},
    "all_delays": _PLC_LOOP
    | _TRANSPORT_DELAY
    | {"stages": [{"name": "only", "step": 0.1}]}
    | {"plant.rates.x": "(gain * delay(flow, transit) - delay(x, 4 / (1 + x))) / tau"},
}


def write_series(directory):
    times = np.arange(800)
    columns = np.c_[times, 8 + 3 * np.sin(times // 6), 1 + np.sin(times / 5)]
    np.savetxt(directory / "series.csv", columns, "%.4f", ",", header="time,target,load", comments="")


def build_short_hold_changes(scenario):
    """Changes that make every schedule change several times within `PERIOD_COUNT` periods."""
    return {
        f"{section}.{name}.changes_every": 12 * scenario.period
        for section in ("goals", "disturbances")
        for name, signal in getattr(scenario, section).items()
        if signal.changes_every
    }


def set_fixed_weights(actor):
    for name, values in actor.named_parameters():
        scale = (0.1 if name.startswith("last") else 1) / np.sqrt(values.shape[-1])
        values.data.numpy()[:] = scale * np.sin(1.7 * np.arange(values.numel()) ** 1.5).reshape(values.shape)


def summarize_rollouts(rollouts):
    """The traces as [rows, plants, columns], and the scores as [rollouts, plants, columns]."""
    rows = slice(ROW_STRIDE - 1, None, ROW_STRIDE)
    traces = [np.dstack([rollout.traces[name][rows] for name in TRACE_NAMES]) for rollout in rollouts]
    score_names = ("cost", "cost_floor", "terms", "excess", "failed", "diverged")
    scores = [np.column_stack([getattr(rollout, name) for name in score_names]) for rollout in rollouts]
    return np.concatenate(traces, dtype=np.float32), np.array(scores, np.float32)
