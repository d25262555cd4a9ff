"""Hysteresis control for actuators with levels: the pairing with goals, and the tuned thresholds."""

import math
from itertools import cycle, product
from typing import Any

import numpy as np

from ...deploy.control.array_backend import NUMPY_DOUBLE
from ...deploy.control.hysteresis_law import THRESHOLDS, HysteresisLawSpec, SwitchSpec
from ...deploy.control.signals import SignalCalculator
from ...plant.parsing.field_types import compute_midpoint, compute_width
from ...plant.scenario.training_options import HysteresisSwitch
from ...sims.closed_loop.plant_batch import PlantBatch
from ...sims.simulator import Doubles
from .design import Design, DesignRequest, TuningParameters

_EPISODE_COUNT = 64
_MIN_THRESHOLD_GAP = 0.02  # Between a step's on and off thresholds, in tuning units.
# Thresholds stay within this fraction of the distance from the setpoint to a limit.
_MAX_LIMIT_FRACTION = 0.85


def build_hysteresis_designs(request: DesignRequest) -> list[Design] | HysteresisLawSpec:
    design = HysteresisDesign(request)
    return design.build_law({}) if design.is_fixed else [design]


class HysteresisDesign:
    """With measured disturbances it blends two sets of thresholds, such as peak and off-peak."""

    def __init__(self, request: DesignRequest) -> None:
        scenario, declared = request.scenario, request.declared.switches
        self._signal_spec = signal_spec = request.plant.signal_spec
        self._declared = {name: declared.get(name, HysteresisSwitch()) for name in signal_spec.actuators}
        self.is_fixed = all(switch.on_at for switch in self._declared.values())
        effects, readings = _measure_switch_effects(request)
        goals = list(signal_spec.goals)
        self._pairings: dict[str, tuple[str, Any]] = {}
        for (name, switch), effect in zip(self._declared.items(), effects, strict=True):
            goal = switch.goal or goals[int(np.abs(effect).argmax())]
            is_increasing = effect[goals.index(goal)] >= 0
            if switch.on_at:
                is_increasing = switch.on_at[0] < switch.off_at[0]
            self._pairings[name] = goal, 1 if is_increasing else -1
        self._disturbances = {
            name: (float(values.mean()), float(values.std()))
            for (name, sensor), values in zip(scenario.sensors.items(), readings.T, strict=True)
            if scenario.is_disturbance_sensor(name)
            and not (sensor.wraps or name in goals)
            and values.std() > 0
        }

    def get_initial_guesses(self) -> list[TuningParameters]:
        """Steps with the same goal and sign are staggered. Each guess blends on one disturbance at most."""
        steps = [
            (name, step)
            for name, actuator in self._signal_spec.actuators.items()
            for step in range(len(actuator.levels) - 1)
            if not self._declared[name].on_at
        ]
        blends = [("", 0.0), *product(self._disturbances, (-1.0, 1.0))]
        guesses = []
        for gap, stagger, centre, (source, shift) in product((0.2, 0.6, 1.5), (0.3, 1.5), (-1, 0, 1), blends):
            tuning: TuningParameters = {}
            for name, step in steps:
                group = [other for other in steps if self._pairings[other[0]] == self._pairings[name]]
                midpoint = centre + stagger * ((group.index((name, step)) + 0.5) / len(group) - 0.5)
                tuning[f"{name} on {step}"] = midpoint - shift + gap
                tuning[f"{name} off {step}"] = midpoint - shift - gap
                if self._disturbances:
                    tuning[f"{name} second_on {step}"] = midpoint + shift + gap
                    tuning[f"{name} second_off {step}"] = midpoint + shift - gap
                    tuning |= {f"{name} by {other}": float(other == source) for other in self._disturbances}
            guesses.append(tuning)
        return guesses

    def build_law(self, tuning: TuningParameters) -> HysteresisLawSpec:
        switches = {name: self._build_switch(name, tuning) for name in self._declared}
        gains = {name: self._describe_switch(switch) for name, switch in switches.items()}
        return HysteresisLawSpec(switches=switches, gains=gains)

    def _build_switch(self, name: str, tuning: TuningParameters) -> SwitchSpec:
        (goal, sign), declared = self._pairings[name], self._declared[name]
        levels = list(self._signal_spec.actuators[name].levels)
        blend, offset = {}, 0.0
        if declared.on_at:
            offsets = self._get_threshold_origin(goal) - np.array([declared.on_at, declared.off_at])
            sets = (sign * offsets).tolist()
        else:
            sets = self._compute_thresholds(name, "", tuning)
        if self._disturbances and not declared.on_at:
            sets += self._compute_thresholds(name, "second_", tuning)
            offset = 0.5 + tuning.setdefault(f"{name} blend", 0.0) / 2
            for source, (mean, standard_deviation) in self._disturbances.items():
                blend[source] = float(np.sinh(tuning[f"{name} by {source}"])) / 2 / standard_deviation
                offset -= blend[source] * mean
        thresholds = dict(zip(THRESHOLDS, cycle(sets), strict=False))
        return SwitchSpec(goal=goal, sign=sign, levels=levels, blend=blend, blend_offset=offset, **thresholds)

    def _compute_thresholds(self, name: str, prefix: str, tuning: TuningParameters) -> list[list[float]]:
        """The on and the off thresholds. They stay inside the limits, as this law is also the fallback."""
        signal_spec, (goal, sign) = self._signal_spec, self._pairings[name]
        goal_spec, limit = signal_spec.goals[goal], signal_spec.limits.get(goal)
        unit = max(compute_width(goal_spec.band) / 4 if goal_spec.band else 0, goal_spec.tolerance)
        low, high = limit.inner_range if limit else (-np.inf, np.inf)
        lowest, highest = signal_spec.setpoints[goal].range
        distances = np.array([highest - high, lowest - low])
        min_threshold, max_threshold = np.sort(sign * _MAX_LIMIT_FRACTION * distances)
        steps, gap = range(len(signal_spec.actuators[name].levels) - 1), _MIN_THRESHOLD_GAP * unit
        on = unit * np.sort([tuning[f"{name} {prefix}on {step}"] for step in steps])
        off = unit * np.sort([tuning[f"{name} {prefix}off {step}"] for step in steps])
        on = np.clip(on, min_threshold + gap, max_threshold)
        return [on.tolist(), np.clip(off, min_threshold, on - gap).tolist()]

    def _get_threshold_origin(self, goal: str) -> float:
        """Declared thresholds are readings for a goal with a band, and otherwise setpoint offsets."""
        return compute_midpoint(self._signal_spec.goals[goal].band or (0, 0))

    def _describe_switch(self, switch: SwitchSpec) -> dict[str, Any]:
        gains: dict[str, Any] = {"goal": switch.goal}
        for key in THRESHOLDS[: 4 if switch.blend else 2]:
            offsets = switch.sign * np.array(getattr(switch, key))
            gains[f"{key}_at"] = (self._get_threshold_origin(switch.goal) - offsets).tolist()
        if switch.blend:
            gains["second_share"] = {"offset": switch.blend_offset, **switch.blend}
        return gains


def _measure_switch_effects(request: DesignRequest) -> tuple[Doubles, Doubles]:
    """Each actuator's effect on each goal, in tolerances, and the sensors' initial readings.

    It simulates the lowest and the highest level, because the derivative between them may be zero.
    """
    scenario, stage, _, plant, seed = request
    signal_spec = plant.signal_spec
    actuator_count, signals = len(signal_spec.actuators), SignalCalculator(signal_spec, NUMPY_DOUBLE)
    shape = actuator_count, 2, _EPISODE_COUNT, -1
    plant_batch = PlantBatch(scenario, stage, math.prod(shape[:3]), seed, copy_count=2 * actuator_count)
    readings, commands = plant_batch.truth[:_EPISODE_COUNT], plant_batch.applied.reshape(shape).copy()
    for column, actuator in enumerate(signal_spec.actuators.values()):
        commands[column, :, :, column] = np.array(actuator.range)[:, None]
    effects = np.zeros((actuator_count, len(signal_spec.goals)))
    for _ in range(max(scenario.episode_step_count // 4, 1)):
        plant_batch.step(commands.reshape(-1, actuator_count))
        values = signals.compute_goal_values(signals.compute_signals(plant_batch.truth, plant_batch.setpoint))
        low, high = np.where(plant_batch.diverged[:, None], np.nan, values).reshape(shape).swapaxes(0, 1)
        effects += np.nan_to_num(signals.wrap_goal_angles(high - low)).mean(axis=1)
    return effects / scenario.goal_tolerances, readings
