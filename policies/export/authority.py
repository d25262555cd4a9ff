"""A trained policy at less than its trained authority."""

import copy
from collections.abc import Sequence

import torch

from ..rl.torch_actors import Actor
from ..training.training_plan import TrainingPlan


def limit_authority(
    plan: TrainingPlan, actor: Actor, authority: Sequence[float]
) -> tuple[TrainingPlan, Actor]:
    """Clip the residual at `authority`, per actuator. Inside that bound it is unchanged."""
    trained_authority = plan.task.trim.authority
    if list(authority) == trained_authority:
        return plan, actor
    limited = copy.deepcopy(actor)
    # residual = authority * clip(gain * output, -1, 1), so authority * gain must stay the same.
    ratios = [old / new if new else 1.0 for old, new in zip(trained_authority, authority, strict=True)]
    limited.gain = actor.gain * torch.tensor(ratios)
    residual_policy = plan.task.trim.model_copy(update={"authority": list(authority)})
    return plan.model_copy(update={"task": plan.task.model_copy(update={"trim": residual_policy})}), limited
