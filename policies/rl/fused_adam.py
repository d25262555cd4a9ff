"""torch's Adam without `torch.optim.Optimizer`, whose first use imports the compiler: 1.5 s of every run."""

from typing import Any

import torch
from torch.optim.adam import adam

_STATE_KEYS = ("exp_avg", "exp_avg_sq", "step")


class FusedAdam:
    def __init__(self, parameters: Any, lr: float = 1e-3, eps: float = 1e-8) -> None:
        """`parameters` may be a list of lists, each with its own learning rate."""
        items, self._eps = list(parameters), eps
        self.param_groups: list[Any] = [
            {"params": group, "lr": lr} for group in (items if isinstance(items[0], list) else [items])
        ]
        self.state: dict[str, torch.Tensor] = {}  # By "INDEX.KEY", as checkpoints store it.

    def zero_grad(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        first_index = 0
        for group in self.param_groups:
            rows = [
                (parameter, parameter.grad, *(self._get_state(index, key, parameter) for key in _STATE_KEYS))
                for index, parameter in enumerate(group["params"], first_index)
                if parameter.grad is not None
            ]
            first_index += len(group["params"])
            if rows:
                parameters, gradients, means, squares, steps = map(list, zip(*rows, strict=True))
                options: Any = {
                    "beta1": 0.9,
                    "beta2": 0.999,
                    "weight_decay": 0.0,
                    "amsgrad": False,
                    "maximize": False,
                }
                adam(
                    parameters,
                    gradients,
                    means,
                    squares,
                    [],
                    steps,
                    fused=True,
                    lr=group["lr"],
                    eps=self._eps,
                    **options,
                )

    def _get_state(self, index: int, key: str, parameter: torch.Tensor) -> torch.Tensor:
        value = self.state.get(name := f"{index}.{key}")
        if value is None:
            value = parameter.new_zeros(() if key == "step" else parameter.shape)
        self.state[name] = value = value.to(parameter.device)
        return value
