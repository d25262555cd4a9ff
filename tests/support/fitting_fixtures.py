"""Small plants with known parameters, and logs of them from SciPy or from the simulator."""

import json

import numpy as np
from scipy.integrate import solve_ivp
from scipy.signal import lsim

from bumpless.cli.main import main
from bumpless.sims.closed_loop.plant_batch import PlantBatch
from bumpless.sims.closed_loop.rollout import run_episodes
from bumpless.sims.stage_resolver import resolve_stages

# Most tests share these equations, so that they compile once.
OVEN = """\
# An oven.
period: 2 s
parameters:
  gain: {value: 0.5, fit: [0.05, 5]}  # K per %
  lag:
    value: 30  # a guess
    fit: [5, 500]

  # The room.
  ambient: {value: 22, fit: [10, 35], per_log: true}
  efficiency: 1
plant:
  states: {heat: {start: ambient}}
  rates: {heat: (ambient + efficiency * gain * heater - heat) / lag}
actuators:
  heater: {unit: "%", range: [0, 100], safe: 0}
sensors:
  temperature: {reads: heat, unit: degC, range: [0, 200]}
"""
AXIS = """<mujoco><worldbody><body name="table"><joint name="x" type="slide" axis="1 0 0"/>
<inertial pos="0 0 0" mass="5" diaginertia="1 1 1"/></body></worldbody></mujoco>"""


def generate_steps(row_count, hold_rows, seed=0, low=0, high=100):
    levels = np.random.default_rng(seed).uniform(low, high, row_count // hold_rows + 1).round(1)
    levels[0] = low
    return np.repeat(levels, hold_rows)[:row_count]


def compute_linear_response(numerator, denominator, inputs, period, delay=0.0):
    """SciPy's zero-order-hold response, on a grid of `period` / 10 to allow a fractional `delay`."""
    fine_inputs = np.concatenate([np.zeros(round(10 * delay / period)), np.repeat(inputs, 10)])[
        : 10 * len(inputs)
    ]
    return lsim(
        (numerator, denominator), fine_inputs, np.arange(len(fine_inputs)) * period / 10, interp=False
    )[1][::10]


def generate_oven_columns(gain=0.8, lag=60.0, ambient=20.0, delay=0.0, seed=0, rows=300, noise=0.02):
    heater = generate_steps(rows, 40, seed)
    heat = ambient + compute_linear_response([gain], [lag, 1], heater, 2.0, delay)
    heat += np.random.default_rng(seed).normal(0, noise, rows)
    return {"time": np.arange(rows) * 2.0, "heater": heater, "temperature": heat}


def simulate_closed_loop(acceleration, control, period, row_count):
    """Log a second-order plant under the discrete controller `control`, integrated by SciPy."""
    state, logged = np.zeros(2), []
    noise = np.random.default_rng(0).normal(0, 1e-4, row_count)
    for row, target in enumerate(generate_steps(row_count, 50, low=-0.2, high=0.2)):
        effort = control(target - state[0] - noise[row], state[1])
        logged.append((row * period, effort, state[0] + noise[row]))
        solution = solve_ivp(
            lambda _, x, u=effort: [x[1], acceleration(*x, u)], (0, period), state, rtol=1e-8
        )
        state = solution.y[:, -1]
    return dict(zip(("time", "effort", "position"), np.transpose(logged), strict=True))


def write_log(path, columns):
    rows = np.column_stack(list(columns.values()))
    np.savetxt(path, rows, fmt="%.9g", delimiter=",", header=",".join(columns), comments="")
    return path


def write_file(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def run_command(capfd, *arguments):
    """Return the exit code and the JSON output."""
    code = main([*map(str, arguments), "--json"])
    return code, json.loads(capfd.readouterr().out)


def simulate_commands(scenario, commands, count=1):
    """Return the last stage's plant batch, and its true sensor values as [1 + periods, plants, sensors]."""
    plant_batch = PlantBatch(scenario, resolve_stages(scenario)[-1], count, seed=0)
    readings = [plant_batch.truth]
    for command in commands:
        plant_batch.step(np.tile(command, (count, 1)))
        readings.append(plant_batch.truth)
    return plant_batch, np.array(readings)


def write_controlled_logs(directory, scenario, control, count=3, seed=0):
    """Write one CSV file per episode of the last stage under `control`."""
    plant_batch = PlantBatch(scenario, resolve_stages(scenario)[-1], count, seed)
    traces = run_episodes(plant_batch, control, record=True).traces
    directory.mkdir(exist_ok=True)
    paths = []
    for episode in range(count):
        columns = {"time": np.arange(scenario.episode_step_count) * scenario.period}
        columns |= dict(zip(scenario.actuators, traces["command"][:, episode].T, strict=True))
        columns |= dict(zip(scenario.sensors, traces["measured"][:, episode].T, strict=True))
        paths.append(write_log(directory / f"episode{episode}.csv", columns))
    return paths
