"""LQG control: an LQR on a steady-state Kalman filter, with targets and integral action, as a linear law.

The plant is x <- A x + B u + E w. The filter's state z = (x, w) includes w: each disturbance, and a bias on
each actuator that absorbs model error, all modelled as random walks. With readings y, each period computes

    p = A_z z + B_z applied                                   prediction
    z <- p + L (y - C p)                                      correction
    r = measured goal values + e                              setpoint, within the cap on the error e
    (x_s, u_s) = N_r r + N_w w + N_p (speed, acceleration)    steady-state target
    i <- i + T / Ti [K, I] N_r e_i + k_t (applied - last command)    integral of the capped error e_i
    command = u_s - K (x - x_s) + i

The Riccati equations are solved in scaled units, in which the matrices are well conditioned.
"""

import itertools
import math
from contextlib import suppress
from functools import partial

import numpy as np
from scipy.linalg import lapack, null_space

from ...deploy.control.control_laws import LinearLawSpec
from ...plant.parsing.field_types import compute_width
from ...sims.closed_loop.finite_differences import DerivativeError
from ...sims.simulator import Doubles
from ...sims.simulator_factory import get_backend
from .design import Design, DesignRequest, TuningParameters, decode_positive
from .linear_plant import LinearPlant, linearize_plant

# A slight decay keeps the Riccati equations solvable for uncontrollable or unobservable integrators.
_DECAY = 1 - 1e-4
_MAX_DOUBLINGS = 40


def build_lqr_designs(request: DesignRequest) -> list[Design]:
    """One on the small-signal model, and one on the large-signal model if that differs."""
    designs: list[Design] = [LqrDesign(request.plant)]
    if get_backend(request.stage.simulator).integrates_rates:
        with suppress(DerivativeError):  # A large move can leave the domain of the equations.
            plant = linearize_plant(request.scenario, request.stage, request.declared.at, large_signal=True)
            designs += [] if plant.is_similar_to(request.plant) else [LqrDesign(plant)]
    return designs


class LqrDesign:
    def __init__(self, plant: LinearPlant) -> None:
        self._plant, scenario = plant, plant.scenario
        self._actuator_spans, self._sensor_spans = scenario.actuator_spans, scenario.sensor_spans
        self._tolerances = scenario.goal_tolerances
        self._load_matrix = np.hstack([plant.control, plant.disturbance])  # E: a load is an element of w.
        state_count, load_count = self._load_matrix.shape
        spans = [compute_width(disturbance.range) or 1e-9 for disturbance in scenario.disturbances.values()]
        load_spans = np.array([*self._actuator_spans, *spans])
        # A state's scale is its largest early response to a full-span step.
        scale = np.abs(plant.step_responses[: max(10, state_count)] * load_spans).max(axis=(0, 2))
        self._state_scale = np.where(scale > 1e-12 * scale.max(), scale, 1.0)
        self._filter_scale = np.concatenate([self._state_scale, load_spans])
        self._transition = np.eye(state_count + load_count)  # A_z
        self._transition[:state_count] = np.hstack([plant.transition, self._load_matrix])
        self._control = np.pad(plant.control, ((0, load_count), (0, 0)))  # B_z
        self._observation = np.eye(state_count + load_count)[plant.measured]  # C
        sensors = scenario.sensors.values()
        noise = np.array([sensor.noise[1] + sensor.resolution[1] / math.sqrt(12) for sensor in sensors])
        self._noise_std = np.maximum(noise, 1e-4 * self._sensor_spans)
        self._angles = [index for index, sensor in enumerate(sensors) if sensor.wraps]
        self._goal_targets, self._load_targets, self._profile_targets = self._solve_targets()
        scale = self._filter_scale
        drift = (np.eye(len(scale)) - self._transition) * scale / scale[:, None]
        self._initial_estimate = self._solve_initial_estimate(drift)
        self._angle_shifts = self._solve_angle_shifts(drift)

    def get_initial_guesses(self) -> list[TuningParameters]:
        grid = itertools.product((0.0, 1.5, 3.0, 4.5), (2.5, 4.5), (-5.0, -2.5), (-9.0, -5.0))
        return [
            {f"effort {index}": effort for index in range(len(self._actuator_spans))}
            | {f"cap {index}": cap for index in range(len(self._tolerances))}
            | {"input noise": noise, "bias noise": bias}
            for effort, cap, noise, bias in grid
        ]

    def build_law(self, tuning: TuningParameters) -> LinearLawSpec:
        """Each quantity is a matrix on the law's inputs. The states are z, i and the last angle readings."""
        plant, scenario, angles = self._plant, self._plant.scenario, self._angles
        state_count, actuator_count = plant.control.shape
        goal_count, sensor_count = plant.goal_from_sensors.shape
        feedback_gain, kalman_gain = self._solve_feedback_gain(tuning), self._solve_kalman_gain(tuning)
        filter_size = len(self._transition)
        selectors = plant.build_selectors(filter_size + actuator_count + len(angles))
        signal, setpoint, error, integrand, change, applied, saturation_error, state = selectors
        estimate, integral, previous_angles = np.vsplit(state, [filter_size, filter_size + actuator_count])
        # When an angle's reading wraps around, the estimate must jump by the same full turn.
        wraparound = signal[angles] - previous_angles - change[angles]
        predicted = self._transition @ estimate + self._control @ applied + self._angle_shifts @ wraparound
        estimate = predicted + kalman_gain @ (signal[:sensor_count] - self._observation @ predicted)
        target_gain = np.hstack([feedback_gain, np.eye(actuator_count)])
        reference_gain = target_gain @ self._goal_targets
        reset_rate = min(decode_positive(tuning, "integral", -5.0), 0.5)
        tracking_rate = min(reset_rate * decode_positive(tuning, "tracking", 0.0), 1.0)
        integral = integral + reset_rate * reference_gain @ integrand + tracking_rate * saturation_error
        command = (
            reference_gain @ (plant.goal_from_sensors @ signal[:sensor_count] + error)
            + target_gain @ self._load_targets @ estimate[state_count:]
            - feedback_gain @ estimate[:state_count]
            + integral
        )
        if channel_count := self._profile_targets.shape[1]:
            lead = 1 + 0.2 * np.array([tuning.setdefault(f"profile {i}", 0.0) for i in range(channel_count)])
            command += target_gain @ (self._profile_targets * lead) @ setpoint[goal_count:]
        error_caps = _decode_vector(tuning, "cap", goal_count, 4.0) * self._tolerances
        caps = np.concatenate([error_caps, decode_positive(tuning, "integral cap", 1.0) * self._tolerances])
        start = np.zeros((len(state), len(signal) + actuator_count))
        start[filter_size + actuator_count :, angles] = np.eye(len(angles))
        start[:filter_size, :sensor_count] = self._initial_estimate[:, :sensor_count]
        start[:filter_size, len(signal) :] = self._initial_estimate[:, sensor_count:]
        is_significant = np.abs(reference_gain) > 1e-9 * np.abs(reference_gain).max()
        rows = zip(scenario.actuators, np.where(is_significant, reference_gain, 0).tolist(), strict=True)
        gains = {
            "per_unit_of_error": {name: dict(zip(scenario.goals, row, strict=True)) for name, row in rows},
            "error_cap": dict(zip(scenario.goals, error_caps.tolist(), strict=True)),
            "integral_time": scenario.period / reset_rate,
        }
        update = np.vstack([command, estimate, integral, signal[angles]])
        return plant.assemble_law("lqr", gains, caps, start, update)

    def _solve_feedback_gain(self, tuning: TuningParameters) -> Doubles:
        """K = (R + B'PB)^-1 (B'PA + S'), which minimizes the sum of x'Qx + u'Ru + 2 x'Su.

        The cost is the weighted squares of the goals, the other sensors, u, and u minus the last command.
        """
        plant, scale, spans = self._plant, self._state_scale, self._actuator_spans
        weights = np.zeros(len(scale))
        goal_weights = _decode_vector(tuning, "goal", len(self._tolerances) - 1, 0.0)
        weights[plant.goals] = np.array([1.0, *goal_weights]) / self._tolerances
        # The sensors without a goal, mostly speeds, provide the damping.
        others = [i for i, name in enumerate(plant.scenario.sensors) if name not in plant.scenario.goals]
        sensor_weights = _decode_vector(tuning, "sensor", len(others), 2.0)
        weights[plant.measured][others] = sensor_weights / self._sensor_spans[others]
        effort = _decode_vector(tuning, "effort", len(spans), 2.0)
        weights[plant.last_command] = move_weights = effort * decode_positive(tuning, "moves", 0.0) / spans
        transition = _DECAY * plant.transition * scale / scale[:, None]
        control = plant.control * spans / scale[:, None]
        state_cost = np.diag((weights * scale) ** 2)
        command_cost = np.diag(((effort / spans) ** 2 + move_weights**2) * spans**2)
        cross_cost = np.zeros_like(control)
        cross_cost[plant.last_command] = -np.diag(move_weights**2 * spans * scale[plant.last_command])
        # Substituting u = v - R^-1 S'x removes the cross term and leaves P unchanged.
        shift, coupling = (np.linalg.solve(command_cost, matrix.T) for matrix in (cross_cost, control))
        reduced_cost = state_cost - cross_cost @ shift
        value = solve_riccati(transition - control @ shift, control @ coupling, reduced_cost)
        hessian = command_cost + control.T @ value @ control
        gain = np.linalg.solve(hessian, control.T @ value @ transition + cross_cost.T)
        return np.asarray(spans[:, None] * gain / scale)

    def _solve_kalman_gain(self, tuning: TuningParameters) -> Doubles:
        """L = P C' (C P C' + I)^-1, with the prediction's covariance P and readings scaled to unit noise."""
        plant, scale, state_count = self._plant, self._filter_scale, len(self._state_scale)
        decode_std = partial(decode_positive, tuning)
        load_std = [decode_std("bias noise", -7.0)] * len(self._actuator_spans)
        load_std += [decode_std("disturbance noise", -3.0) for _ in plant.scenario.disturbances]
        transition = _DECAY * self._transition * scale / scale[:, None]
        observation = self._observation * scale / self._noise_std[:, None]
        input_noise = decode_std("input noise", -4.0) * self._control * self._actuator_spans / scale[:, None]
        # A load's change affects the plant in the same period, as in the simulator.
        load_noise = transition[:, state_count:] * load_std
        state_variance = decode_std("state noise", -7.0) ** 2 * (np.arange(len(scale)) < state_count)
        process = input_noise @ input_noise.T + load_noise @ load_noise.T + np.diag(state_variance)
        covariance = solve_riccati(transition.T, observation.T @ observation, process)
        innovation_covariance = observation @ covariance @ observation.T + np.eye(len(observation))
        gain = np.linalg.solve(innovation_covariance, observation @ covariance).T
        return np.asarray(scale[:, None] * gain / self._noise_std)

    def _solve_targets(self) -> tuple[Doubles, Doubles, Doubles]:
        """N_r, N_w and N_p. Each solves (I - A) x_s - B u_s = forcing, with the least-squares goal error."""
        plant, state_scale, period_s = self._plant, self._state_scale, self._plant.scenario.period
        state_count, goal_count = len(state_scale), len(self._tolerances)
        scale = np.concatenate([state_scale, self._actuator_spans])
        steady = np.hstack([np.eye(state_count) - plant.transition, -plant.control])
        steady = steady * scale / state_scale[:, None]
        goal_rows = (np.eye(len(scale)) * scale)[plant.goals] / self._tolerances[:, None]
        null_basis = null_space(steady, rcond=1e-7)

        def solve_target(forcing: Doubles, goal_values: Doubles | float = 0.0) -> Doubles:
            particular = np.linalg.lstsq(steady, forcing / state_scale[:, None], rcond=1e-7)[0]
            residual = goal_values / self._tolerances[:, None] - goal_rows @ particular
            coefficients = np.linalg.lstsq(goal_rows @ null_basis, residual, rcond=1e-5)[0]
            return np.asarray(scale[:, None] * (particular + null_basis @ coefficients))

        position = solve_target(np.zeros((state_count, goal_count)), np.eye(goal_count))
        speed = solve_target(-period_s * position[:state_count])
        displacement = period_s * speed[:state_count] + period_s**2 / 2 * position[:state_count]
        acceleration = solve_target(-displacement)
        profiled = [index for index, goal in enumerate(plant.scenario.goals.values()) if goal.profile]
        profiles = np.stack([speed[:, profiled], acceleration[:, profiled]], axis=-1).reshape(len(scale), -1)
        return position, solve_target(self._load_matrix), profiles

    def _solve_angle_shifts(self, drift: Doubles) -> Doubles:
        """Per angle: the steady change of z that changes only its reading. `drift` is I - A_z, scaled."""
        null_basis = self._filter_scale[:, None] * null_space(drift, rcond=1e-7)
        readings = self._observation @ null_basis / self._sensor_spans[:, None]
        unit_changes = np.diag(1 / self._sensor_spans)[:, self._angles]
        return np.asarray(null_basis @ np.linalg.lstsq(readings, unit_changes, rcond=1e-7)[0])

    def _solve_initial_estimate(self, drift: Doubles) -> Doubles:
        """Maps (y, applied) to the z that matches y and has the least drift, with a small ridge term."""
        scale = self._filter_scale
        reading_weights = 1e3 / scale[self._plant.measured]
        readings = self._observation * scale * reading_weights[:, None]
        conditions, sensor_count = np.vstack([readings, drift, 1e-3 * np.eye(len(scale))]), len(readings)
        right_side = np.zeros((len(conditions), sensor_count + self._control.shape[1]))
        right_side[:sensor_count, :sensor_count] = np.diag(reading_weights)
        right_side[sensor_count : sensor_count + len(scale), sensor_count:] = self._control / scale[:, None]
        return np.asarray(scale[:, None] * np.linalg.lstsq(conditions, right_side)[0])


@np.errstate(all="ignore")
def solve_riccati(transition: Doubles, coupling: Doubles, cost: Doubles) -> Doubles:
    """P = A'P (I + G P)^-1 A + Q, where G = B R^-1 B'. Each iteration doubles the horizon (Anderson, 1978).

    On these matrices it is faster and more accurate than SciPy's QZ method.
    """
    size, identity = len(transition), np.eye(len(transition))
    for _ in range(_MAX_DOUBLINGS):
        solved = lapack.dgesv(identity + coupling @ cost, np.concatenate([transition, coupling], axis=1))[2]
        cost = cost + transition.T @ cost @ solved[:, :size]
        coupling = coupling + transition @ solved[:, size:] @ transition.T
        transition = transition @ solved[:, :size]
        if np.abs(transition).max() < 1e-8:
            return (cost + cost.T) / 2
    raise np.linalg.LinAlgError("the Riccati equation has no stabilizing solution")


def _decode_vector(tuning: TuningParameters, name: str, length: int, default: float) -> Doubles:
    return np.array([decode_positive(tuning, f"{name} {index}", default) for index in range(length)])
