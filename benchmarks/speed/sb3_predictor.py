"""The peer of the loop's rows: stable-baselines3's default PPO network on the sensors and setpoints."""

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO


def build_predictor(signal_spec):
    torch.set_num_threads(1)
    environment = gymnasium.Env()
    sizes = len(signal_spec.sensors) + len(signal_spec.setpoints), len(signal_spec.actuators)
    environment.observation_space, environment.action_space = (
        gymnasium.spaces.Box(-1, 1, (size,)) for size in sizes
    )
    model, observation = PPO("MlpPolicy", environment, device="cpu"), np.zeros(sizes[0], np.float32)
    return lambda: model.predict(observation, deterministic=True)
