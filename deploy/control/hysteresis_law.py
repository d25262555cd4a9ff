"""The classical law for actuators with levels: each step between levels has an on and an off threshold."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from ...plant.parsing.base_model import SectionModel
from .array_backend import Array
from .law_protocol import LawInputs
from .signals import SignalCalculator

THRESHOLDS = ("on", "off", "second_on", "second_off")


class SwitchSpec(SectionModel):
    """Thresholds are on the goal's error times `sign`. Measured disturbances blend them with a second set."""

    goal: str
    sign: Literal[-1, 1]  # 1 where stepping up raises the goal's value.
    levels: list[float]
    on: list[float]
    off: list[float]
    second_on: list[float]
    second_off: list[float]
    # Weight of the second set = clip(blend . signals + blend_offset, 0, 1)
    blend: dict[str, float] = {}
    blend_offset: float = 0.0


class HysteresisLawSpec(SectionModel):
    type: Literal["hysteresis"] = "hysteresis"
    gains: dict[str, Any] = {}  # For display only.
    switches: dict[str, SwitchSpec]


class HysteresisLaw:
    """Its only state is the applied level. Several specs run in parallel on [specs, batch, columns]."""

    memory_size = 0

    def __init__(self, specs: Sequence[HysteresisLawSpec], signals: SignalCalculator) -> None:
        self._backend = backend = signals.backend
        spec_constants = [_build_step_constants(spec, signals) for spec in specs]
        self._constants = {}
        for key, first in spec_constants[0].items():
            stacked = np.array([np.atleast_2d(constants[key]) for constants in spec_constants])
            self._constants[key] = backend.make_constant(first if len(specs) == 1 else stacked)

    def step(self, inputs: LawInputs, memory: Array) -> tuple[Array, Array]:
        xp, constants = self._backend.xp, self._constants
        blend_fraction = xp.clip(inputs.signal_values @ constants["blend"] + constants["offset"], 0.0, 1.0)
        is_step_on = inputs.applied @ constants["owner"] > constants["midpoint"]
        first, second = (
            xp.where(is_step_on, constants[f"{prefix}off"], constants[f"{prefix}on"])
            for prefix in ("", "second_")
        )
        excess = inputs.error @ constants["sign"] - (first + blend_fraction * (second - first))
        # `0 * excess` propagates NaN, so that the guard detects it.
        steps = xp.where(excess > 0, constants["size"], 0 * excess)
        return constants["lowest"] + steps @ constants["sum"], memory


def _build_step_constants(spec: HysteresisLawSpec, signals: SignalCalculator) -> dict[str, Any]:
    """The last axis runs over every actuator's steps, except in `lowest` and `sum`."""
    signal_spec = signals.signal_spec
    steps = [
        {
            "owner": [name == actuator for actuator in signal_spec.actuators],
            "sign": [switch.sign * (switch.goal == goal) for goal in signal_spec.goals],
            "blend": [switch.blend.get(signal, 0.0) for signal in signals.names],
            "offset": switch.blend_offset,
            **{key: getattr(switch, key)[step] for key in THRESHOLDS},
            "midpoint": (lower + upper) / 2,
            "size": upper - lower,
        }
        for name, switch in spec.switches.items()
        for step, (lower, upper) in enumerate(pairwise(switch.levels))
    ]
    columns = {key: np.array([step[key] for step in steps], float).T for key in steps[0]}
    lowest = [spec.switches[name].levels[0] for name in signal_spec.actuators]
    return columns | {"lowest": lowest, "sum": columns["owner"].T}
