"""Trains NeuroMANCER's differentiable predictive control on the two-tank problem, and scores the policy.

The structure is that of its two-tank tutorial: a bounded MLP and an RK4 model in a `System`, a `PenaltyLoss`,
AdamW and its `Trainer`. To speed it up, the policy's inputs are normalized and include the error, the horizon
is shorter, and the learning rate decays.
"""

import os
import time
from typing import NamedTuple

# Otherwise pyts, which neuromancer imports only for plots, compiles for tens of seconds in every process.
os.environ["NUMBA_DISABLE_JIT"] = "1"

import torch
import two_tank
from measurement import run_worker_main
from neuromancer.callbacks import Callback
from neuromancer.constraint import variable
from neuromancer.dataset import DictDataset
from neuromancer.dynamics.integrators import RK4
from neuromancer.dynamics.ode import ODESystem
from neuromancer.loss import PenaltyLoss
from neuromancer.modules.blocks import MLP_bounds
from neuromancer.problem import Problem
from neuromancer.system import Node, System
from neuromancer.trainer import Trainer

BATCHES_PER_EPOCH = 10


class Hyperparameters(NamedTuple):
    """The defaults gave the lowest cost in equal time among six combinations."""

    horizon_periods: int = 6
    mean_hold_periods: int = 3
    batch_size: int = 200
    hidden_size: int = 32
    learning_rate: float = 0.03


class TwoTankModel(ODESystem):
    def ode_equations(self, levels, command, demand):
        upper_outflow, lower_outflow = (two_tank.OUTLET * levels.clamp(min=1e-6).sqrt()).unbind(1)
        pump, valve = command.unbind(1)
        inflow = two_tank.INLET * pump
        lower_inflow = valve * inflow + upper_outflow
        return torch.stack([inflow - lower_inflow, lower_inflow - lower_outflow - demand[:, 0]], dim=1)


class Policy(torch.nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.network = MLP_bounds(insize=9, outsize=2, hsizes=[hidden_size] * 2, nonlin=torch.nn.GELU)
        # Of the levels, setpoints, errors, demand and previous command.
        self.mean = torch.tensor([0.325, 0.65, 0.325, 0.65, 0, 0, 0.0025, 0.45, 0.35])
        self.scale = torch.tensor([0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.0025, 0.2, 0.2])

    def forward(self, levels, setpoints, demand, previous_command):
        features = torch.cat([levels, setpoints, setpoints - levels, demand, previous_command], dim=1)
        return self.network((features - self.mean) / self.scale)


class LearningRateDecay(Callback):
    def __init__(self, optimizer, epoch_count):
        self._schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
            optimizer, epoch_count * BATCHES_PER_EPOCH
        )

    def end_batch(self, trainer, output):
        self._schedule.step()


def build_problem(policy, horizon_periods):
    # The model reads `command` of the current period, and `applied` is the same signal one period later.
    integrator = RK4(TwoTankModel(insize=5, outsize=2), h=two_tank.PERIOD_S)
    nodes = [
        Node(policy, ["levels", "setpoints", "demand", "applied"], ["command"], name="policy"),
        Node(integrator, ["levels", "command", "demand"], ["levels"], name="model"),
        Node(torch.nn.Identity(), ["command"], ["applied"], name="delay"),
    ]
    # An equality's penalty is the mean absolute difference, so the factor 2 sums the two columns.
    tracking = 2 / two_tank.TOLERANCE * (variable("levels")[:, 1:, :] == variable("setpoints"))
    movement = 2 * two_tank.MOVE_WEIGHT * (variable("command") == variable("applied")[:, :-1, :])
    tracking.name, movement.name = "tracking", "movement"
    return Problem(
        [System(nodes, nsteps=horizon_periods, name="loop")], PenaltyLoss([tracking, movement], [])
    )


def build_batches(name, seed, batch_count, settings):
    """Collated once, to save the time of a `DataLoader` in every epoch."""
    episodes = two_tank.sample_episodes(
        seed, batch_count * settings.batch_size, settings.horizon_periods, settings.mean_hold_periods
    )
    levels, applied, setpoints, demand = map(torch.from_numpy, episodes)
    tensors = {
        "levels": levels[:, None],
        "applied": applied[:, None],
        "setpoints": setpoints,
        "demand": demand,
    }
    dataset = DictDataset(tensors, name=name)
    return [dataset[index::batch_count] | {"name": name} for index in range(batch_count)]


def measure_training(epoch_count, **hyperparameters):
    settings, start_time = Hyperparameters(**hyperparameters), time.process_time()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    policy = Policy(settings.hidden_size)
    problem = build_problem(policy, settings.horizon_periods)
    optimizer = torch.optim.AdamW(problem.parameters(), lr=settings.learning_rate)
    Trainer(
        problem,
        build_batches("train", 0, BATCHES_PER_EPOCH, settings),
        build_batches("dev", 1, 1, settings),
        optimizer=optimizer,
        callback=LearningRateDecay(optimizer, epoch_count),
        epochs=epoch_count,
        warmup=epoch_count,  # Disables early stopping.
    ).train()
    end_time = time.process_time()
    with torch.no_grad():
        cost = two_tank.compute_mean_cost(lambda *inputs: policy(*map(torch.from_numpy, inputs)).numpy())
    return {"learning_cpu_s": end_time - start_time, "cpu_s": end_time, "cost": cost}


if __name__ == "__main__":
    run_worker_main(measure_training)
