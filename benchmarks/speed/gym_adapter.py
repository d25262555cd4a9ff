"""Each Gymnasium task's scenario, and a Bumpless controller as a policy for that task."""

from pathlib import Path

import gymnasium
import numpy as np
from gym_tasks import TASKS

MODEL_DIRECTORY = Path(gymnasium.__file__).parent / "envs/mujoco/assets"

# From the columns of Gymnasium's observation to the scenario's sensors and setpoints.
SIGNAL_CONVERTERS = {
    "pendulum": lambda o: ([np.atan2(o[1], o[0]), o[2]], [0 * o[0]]),
    "inverted_double_pendulum": lambda o: ([o[0], *np.atan2(o[1:3], o[3:5]), *o[5:8]], [0 * o[0]]),
    "reacher": lambda o: ([*np.atan2(o[2:4], o[:2]), *o[6:8]], o[4:6]),
}


def locate_scenario(task_name, seed):
    """Returns the scenario's path and its overrides."""
    changes = {"training.algorithm": TASKS[task_name].algorithm, "training.seed": seed}
    if (model_path := MODEL_DIRECTORY / f"{task_name}.xml").exists():
        changes["plant.model"] = str(model_path)
    return Path(__file__).parent / f"tasks/{task_name}.yaml", changes


def build_gym_policy(task_name, controller, signal_spec):
    """Returns a function from observations to actions, which holds the memory of one batch of episodes."""
    task = TASKS[task_name]
    max_action = gymnasium.make(task.environment_id).action_space.high
    scale = max_action / [actuator.range[1] for actuator in signal_spec.actuators.values()]
    applied, authority, memory = (
        np.full((task.episode_count, size), value, np.float32)
        for size, value in ((len(max_action), 0), (1, 1), (controller.memory_size, 0))
    )

    def select_actions(observations):
        nonlocal applied, memory
        signals = SIGNAL_CONVERTERS[task_name](observations.T)
        measured, setpoint = (np.column_stack(columns).astype(np.float32) for columns in signals)
        command, _, memory = controller(measured, setpoint, applied, authority, memory)
        applied, memory = command.copy(), memory.copy()
        return scale * applied

    return select_actions
