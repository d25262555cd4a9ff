"""PID with anti-windup, filters and feed-forward, assembled as a linear law.

For one loop with period T, goal value y, its change dy over the period, and a(tau) = exp(-T / tau):

    f <- a(filter_time) (f + dy)                            y minus its low-pass filtered value
    d <- a(derivative_filter) (d - v) + v                   v = profile speed - dy / T
    i <- i + K T / Ti e_i + k_t (applied - last command)    back-calculation anti-windup
    h <- a(lag) h + ds                                      high-pass filter of each feed-forward source s
    command = i + K (e + f + Td d) + sum over s of (k_static s + k_transient h)

K, Ti and Td are the ISA gain and times. e and e_i are the error, each clipped to its own cap, so e + f is the
error of the filtered measurement. Feed-forward from the goal's own setpoint acts as setpoint weighting.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from ...deploy.control.control_laws import LinearLawSpec
from ...plant.parsing.field_types import compute_width
from ...plant.scenario.training_options import PidLoop
from ...plant.scenario.validation import format_setpoint_name
from ...sims.simulator import Doubles, Ids
from .design import Design, DesignRequest, TuningParameters, decode_positive
from .linear_plant import LinearPlant

_UNCAPPED = 1e30


def build_pid_designs(request: DesignRequest) -> list[Design] | LinearLawSpec:
    design = PidDesign(request.plant, request.declared.loops)
    is_fixed = all(loop.gain is not None and loop.integral_time is not None for loop in design.loops)
    return design.build_law({}) if is_fixed else [design]


class _Feedforward(NamedTuple):
    static_gain: float
    transient_gain: float = 0.0
    lag_s: float = 0.0


class PidDesign:
    """One loop per actuator. Settings in `loops` are fixed; a declared gain also disables the other terms."""

    def __init__(self, plant: LinearPlant, loops: dict[str, PidLoop]) -> None:
        self._plant, scenario = plant, plant.scenario
        self.loops = [loops.get(name, PidLoop()) for name in scenario.actuators]
        self._responses = plant.step_responses[:, plant.goals]
        self._goal_indices = self._select_pairing()
        declared = {source for loop in scenario.baseline.loops.values() for source in loop.feedforward or ()}
        self._disturbances = [
            name
            for name in scenario.sensors
            if name not in scenario.goals and (name in declared or scenario.is_disturbance_sensor(name))
        ]
        self._signals = list(plant.signal_spec.signals)
        self._setpoints = [format_setpoint_name(name) for name in plant.signal_spec.setpoints]

    def get_initial_guesses(self) -> list[TuningParameters]:
        """For each horizon in periods, the gain that removes 70% of an error within it."""
        horizons, guesses = np.geomspace(1, len(self._responses), 8), []
        for horizon, integral_ratio, derivative_ratio in itertools.product(horizons, (1, 5), (0.02, 0.7)):
            tuning: TuningParameters = {}
            for index in range(len(self.loops)):
                tuning[f"gain {index}"] = math.log(0.7 / abs(self._find_peak_response(index, round(horizon))))
                tuning[f"integral {index}"] = math.log(2 * integral_ratio * horizon)
                tuning[f"derivative {index}"] = math.log(derivative_ratio * horizon)
            guesses.append(tuning)
        return guesses

    def build_law(self, tuning: TuningParameters) -> LinearLawSpec:
        """Each quantity is a row of coefficients on the law's inputs. A loop's states are f, d, i and h."""
        plant, period_s = self._plant, self._plant.scenario.period
        sources = [self._list_feedforward_sources(index) for index in range(len(self.loops))]
        selectors = plant.build_selectors(sum(3 + len(names) for names in sources))
        signal, setpoint, error, integrand, change, applied, saturation_error, state = selectors
        start_signal, start_applied = np.vsplit(np.eye(len(signal) + len(applied)), [len(signal)])
        caps = np.full((2, len(error)), _UNCAPPED)
        next_states: list[Doubles] = []
        commands, initial_states, gains = [], [], {}
        for index, actuator in enumerate(plant.scenario.actuators):
            goal = self._goal_indices[index]
            name, goal_options = list(plant.scenario.goals.items())[goal]
            is_tuned, settings = self.loops[index].gain is None, self._decode_settings(index, tuning)
            gain, integral_time_s = settings["gain"], settings["integral_time"]
            filter_state, derivative_state, integral_state = state[len(next_states) :][:3]
            goal_row = self._build_goal_row(name, goal)
            goal_change = goal_row @ change
            filter_residual = _compute_decay(settings["filter_time"], period_s) * (filter_state + goal_change)
            error_rate = -goal_change / period_s
            if goal_options.profile and is_tuned:
                error_rate = error_rate + setpoint[self._setpoints.index(f"{name}.speed")]
            decay = _compute_decay(settings["derivative_filter"], period_s)
            derivative = decay * derivative_state + (1 - decay) * error_rate
            reset_rate = period_s / integral_time_s if integral_time_s else 0.0
            tracking_ratio = decode_positive(tuning, f"tracking {index}", 0.0) if is_tuned else 1.0
            anti_windup = min(1.0, reset_rate * tracking_ratio) * saturation_error[index]
            integral = integral_state + gain * reset_rate * integrand[goal] + anti_windup
            derivative_term = settings["derivative_time"] * derivative
            command = integral + gain * (error[goal] + filter_residual + derivative_term)
            if is_tuned:
                caps[0, goal] = goal_options.tolerance * decode_positive(tuning, f"cap {goal}", 5.0)
                caps[1, goal] = goal_options.tolerance * decode_positive(tuning, f"integral cap {goal}", 3.0)
                settings |= {"error_cap": caps[0, goal], "integrated_error_cap": caps[1, goal]}
            next_states += [filter_residual, derivative, integral]
            # For a bumpless start, i is the applied command minus the feed-forward.
            initial_integral = start_applied[index]
            for source in sources[index]:
                static_gain, transient_gain, lag_s = self._decode_feedforward(index, source, gain, tuning)
                settings.setdefault("feedforward", {})[source] = static_gain
                if transient_gain:
                    transient = {"gain": transient_gain, "time": lag_s}
                    settings.setdefault("feedforward_transient", {})[source] = transient
                if source in self._signals:
                    column = self._signals.index(source)
                    high_pass = _compute_decay(lag_s, period_s) * state[len(next_states)] + change[column]
                    command = command + static_gain * signal[column] + transient_gain * high_pass
                    initial_integral = initial_integral - static_gain * start_signal[column]
                else:
                    high_pass = 0 * command
                    command = command + static_gain * setpoint[self._setpoints.index(source)]
                    if source == format_setpoint_name(name):
                        initial_integral = initial_integral - static_gain * (goal_row @ start_signal)
                next_states.append(high_pass)
            zero = np.zeros_like(initial_integral)
            initial_states += [zero, zero, initial_integral if integral_time_s else zero]
            initial_states += [zero] * len(sources[index])
            commands.append(command)
            gains[actuator] = {"goal": name, **settings}
        update = np.array(commands + next_states)
        return plant.assemble_law("pid", gains, caps.ravel(), np.array(initial_states), update)

    def _build_goal_row(self, name: str, goal: int) -> Doubles:
        """The goal's value as coefficients on the signals."""
        if name in self._signals:
            return np.asarray(np.eye(len(self._signals))[self._signals.index(name)])
        sensor_weights = self._plant.goal_from_sensors[goal]
        return np.asarray(np.pad(sensor_weights, (0, len(self._signals) - len(sensor_weights))))

    def _decode_settings(self, index: int, tuning: TuningParameters) -> dict[str, Any]:
        """The loop's gain and times in seconds, under the keys of the law's `gains`."""
        loop, period_s = self.loops[index], self._plant.scenario.period
        is_tuned = loop.gain is None

        def decode_value(key: str, default: float = 0.0) -> float:
            return decode_positive(tuning, f"{key} {index}", default)

        sign = np.sign(self._find_peak_response(index))
        integral_s, derivative_s = loop.integral_time, loop.derivative_time
        if derivative_s is None:
            derivative_s = period_s * decode_value("derivative") if is_tuned else 0.0
        return {
            "gain": float(sign * decode_value("gain")) if is_tuned else loop.gain,
            "integral_time": period_s * decode_value("integral") if integral_s is None else integral_s,
            "derivative_time": derivative_s,
            "derivative_filter": derivative_s * (decode_value("filter ratio", -1.5) if is_tuned else 0.1),
            "filter_time": period_s * decode_value("filter", -1.0) if is_tuned else 0.0,
        }

    def _list_feedforward_sources(self, index: int) -> list[str]:
        loop = self.loops[index]
        if loop.feedforward is not None or loop.gain is not None:
            return list(loop.feedforward or {})
        name, goal = list(self._plant.scenario.goals.items())[self._goal_indices[index]]
        if goal.profile:
            return [f"{name}.speed", f"{name}.acceleration", *self._disturbances]
        wraps = name in self._signals and self._plant.signal_spec.signals[name].turn
        is_weighted = compute_width(goal.setpoint_range) > 0 and not wraps
        return [format_setpoint_name(name)] * is_weighted + self._disturbances

    def _decode_feedforward(
        self, index: int, source: str, gain: float, tuning: TuningParameters
    ) -> _Feedforward:
        plant = self._plant
        if declared := self.loops[index].feedforward:
            return _Feedforward(declared[source])
        adjustment = tuning.setdefault(f"{source} to {index}", 0.0)
        if source.endswith(".setpoint"):
            return _Feedforward(0.3 * adjustment * gain)
        if source not in self._signals:  # A profile's speed or acceleration.
            maximum = plant.scenario.setpoint_ranges[source][1]
            return _Feedforward(0.1 * adjustment * plant.scenario.actuator_spans[index] / maximum)
        # Centred on the gain that cancels the disturbances' final effect on the goal, by least squares.
        disturbances = slice(len(self.loops), None)
        reading = plant.step_responses[-1, plant.measured][self._signals.index(source), disturbances]
        goal_response = self._responses[-1, self._goal_indices[index], disturbances]
        effect = goal_response @ reading / (reading @ reading + 1e-30)
        cancelling_gain = float(-effect / self._find_peak_response(index))
        lead = 0.5 * tuning.setdefault(f"{source} lead {index}", 0.0)
        lag_s = plant.scenario.period * decode_positive(tuning, f"{source} lag {index}", 2.0)
        return _Feedforward(cancelling_gain * (1 + 0.2 * adjustment), cancelling_gain * lead, lag_s)

    def _find_peak_response(self, index: int, period_count: int | None = None) -> float:
        """The signed peak of the loop's unit step response within `period_count`, bounded away from zero."""
        response = self._responses[:, self._goal_indices[index], index]
        peak = float(response[np.abs(response[:period_count]).argmax()])
        return math.copysign(max(abs(peak), 1e-4 * np.abs(response).max() + 1e-12), peak)

    def _select_pairing(self) -> list[int]:
        """Each actuator's goal index, from the assignment with the largest product of scaled responses."""
        scenario, goals = self._plant.scenario, list(self._plant.scenario.goals)
        peaks = np.abs(self._responses[:, :, : len(self.loops)]).max(axis=0)
        log_effects = np.log(peaks * scenario.actuator_spans / scenario.goal_tolerances[:, None] + 1e-12).T
        for index, loop in enumerate(self.loops):
            if loop.goal:
                log_effects[index, goals.index(loop.goal)] += 1e3
        pairing: Ids = log_effects.argmax(axis=1)
        if len(set(pairing)) < len(pairing) and len(goals) > 1:
            from scipy.optimize import linear_sum_assignment  # Slow to import, and only conflicts need it.

            rows, columns = linear_sum_assignment(log_effects, maximize=True)
            pairing[rows] = columns
        return [goals.index(loop.goal) if loop.goal else int(pairing[i]) for i, loop in enumerate(self.loops)]


def _compute_decay(time_constant_s: float, period_s: float) -> float:
    return math.exp(-period_s / time_constant_s) if time_constant_s else 0.0
