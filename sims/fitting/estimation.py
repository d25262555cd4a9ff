"""Estimates one set of values from all logs: by a free run, or by multiple shooting over short windows."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...plant.errors import InputError
from ...plant.log_loader import Log
from ...plant.parsing.field_types import format_seconds
from ...plant.scenario.loader import apply_changes, apply_stage_overrides
from ...plant.scenario.root_model import Scenario
from ..closed_loop.finite_differences import DerivativeError
from ..simulator import Doubles
from ..simulator_factory import get_backend
from ..stage_resolver import build_design_stage, resolve_stages
from .decision_variables import DecisionSpace, FitTarget, VariableKey, find_fit_targets
from .least_squares import LeastSquaresProblem
from .parameter_layout import DEFAULT_PRIOR_STD, KNOT_COUNT, ParameterLayout
from .thresholds import GOOD_MISFIT
from .windows import LogSegment, sample_windows, split_log_segments, split_windows

MAX_INTERVALS = 5_000_000
# Budget for one simulation of the logs. Longer logs are fitted on a sample of their windows.
_BUDGET_SHARE, _MIN_BUDGET_INTERVALS, _MAX_BUDGET_INTERVALS = 0.05, 3_000, 40_000
_MIN_WINDOW_ROWS = 24
_MAX_STEP_REFINEMENTS = 2
_STEP_TOLERANCE = 0.05  # Maximum change in a prediction from a finer step, as a fraction of `signal_std`.


@dataclass(frozen=True)
class Estimate:
    problem: LeastSquaresProblem
    vector: Doubles
    horizon_s: float  # Maximum window length; infinite if the logs are simulated from end to end.

    @property
    def layout(self) -> ParameterLayout:
        return self.problem.layout

    @cached_property
    def targets(self) -> dict[str, FitTarget]:
        return find_fit_targets(self.layout)

    @property
    def values(self) -> dict[VariableKey, float]:
        return self.problem.space.unpack_vector(self.vector)

    @property
    def misfit(self) -> float:
        """The geometric mean of RMSE / `signal_std` over the logged sensors."""
        ratios = self.problem.compute_rmse(self.vector) / self.problem.signal_std
        return float(np.exp(np.log(ratios + 1e-9)[self.problem.simulation.has_reading.any(axis=0)].mean()))

    @property
    def noise_std(self) -> Doubles:
        """Each sensor's white noise, estimated from the differences between consecutive errors."""
        errors = self.problem.compute_errors(self.vector[None])[0]
        masks = self.problem.simulation.has_reading.T
        differences = [np.diff(errors[mask, column]) for column, mask in enumerate(masks)]
        return np.array([values.std() / math.sqrt(2) if len(values) > 1 else 0.0 for values in differences])

    @property
    def excess_error(self) -> Doubles:
        return self.compute_excess_error(self.problem.compute_rmse(self.vector))

    def compute_excess_error(self, rmse: Doubles) -> Doubles:
        """Return each sensor's `rmse` in excess of its noise, as a fraction of `signal_std`."""
        # The factor 2 allows for an imprecise noise estimate, and for quantization error that is correlated.
        return np.asarray(np.sqrt(np.maximum(rmse**2 - 2 * self.noise_std**2, 0)) / self.problem.signal_std)

    def build_rows(self, copy_count: int = 1) -> Doubles:
        """Return [copies, windows, slots]."""
        return np.repeat(self.problem.space.build_rows(self.vector[None]), copy_count, axis=0)


def build_layout(
    scenario: Scenario, logs: list[Log], prior_std: float = DEFAULT_PRIOR_STD
) -> ParameterLayout:
    """Return the layout of the last stage's plant, sampled at about the rate of the logs."""
    stages = resolve_stages(scenario)
    stage = stages[-1]
    if get_backend(stage.simulator).integrates_rates and not stage.declared.step:
        # Halve the step, because the fitted plant may be faster than the declared one.
        stage = replace(stage, step_s=build_design_stage(scenario, stages).step_s / 2)
    log_interval_s = min(float(np.median(np.diff(log.time))) for log in logs)
    substep_count = round(scenario.period / stage.step_s)
    interval_s = scenario.period / min(max(round(scenario.period / log_interval_s), 1), substep_count)
    staged = apply_stage_overrides(scenario, stage.declared)
    # A PLC loop's equations include deadband, stiction and backlash only if they are declared as nonzero.
    changes = {
        f"plant.loops.{name}.{key}": list(bounds)
        for name, loop in staged.plant.loops.items()
        for key, bounds in loop.fit
        if bounds and not any(getattr(loop, key))
    }
    staged = apply_changes(staged, changes) if changes else staged
    return ParameterLayout(staged, stage, interval_s, prior_std)


def build_segments(layout: ParameterLayout, logs: list[Log]) -> list[LogSegment]:
    """Split `logs` into segments, and reject a log that is too short or too long."""
    segments, period_s = split_log_segments(layout.scenario, logs), layout.scenario.period
    for index, log in enumerate(logs):
        duration_s = sum(segment.duration_s for segment in segments if segment.log_index == index)
        if not 4 * period_s <= duration_s <= MAX_INTERVALS * layout.interval_s:
            raise InputError(
                f"{log.name}: lasts {format_seconds(duration_s)}, and a fit takes 4 to {MAX_INTERVALS:,} "
                f"periods of {format_seconds(period_s)}. "
                "If its time is not in seconds, set `log.time: COLUMN [UNIT]`"
            )
    return segments


def compute_budget_s(layout: ParameterLayout) -> float:
    """Return the maximum duration of log data that one fit simulates."""
    interval_count = _BUDGET_SHARE * layout.backend.substep_budget / layout.substep_count
    return layout.interval_s * min(max(interval_count, _MIN_BUDGET_INTERVALS), _MAX_BUDGET_INTERVALS)


def compute_min_window_s(layout: ParameterLayout, segments: list[LogSegment]) -> float:
    row_interval_s = max(float(np.median(np.diff(segments[0].time))), layout.interval_s)
    row_count = max(_MIN_WINDOW_ROWS, 6 * len(layout.physics.starts))
    return max(row_count * row_interval_s, 3 * layout.compute_memory_s("sensors"))


def compute_max_window_s(layout: ParameterLayout, segments: list[LogSegment]) -> float:
    """Finite if the logs exceed the budget, or if an unlogged disturbance is limited by its knots."""
    budget_s = compute_budget_s(layout)
    limits_s = [math.inf if sum(segment.duration_s for segment in segments) <= budget_s else budget_s / 4]
    for column, name in enumerate(layout.input_names):
        if name in layout.knots and any(np.isnan(segment.inputs[0, column]) for segment in segments):
            limits_s.append(KNOT_COUNT * layout.knots[name][1])
    return min(limits_s)


def estimate_with_refinement(
    layout: ParameterLayout,
    segments: list[LogSegment],
    horizon_s: float | None,
    global_search: bool = False,
    warm_start: Estimate | None = None,
) -> Estimate:
    """Estimate again with a finer step if the logs or the fitted values make the equations too stiff."""
    estimate = estimate_parameters(layout, segments, horizon_s, global_search, warm_start)
    has_automatic_step = layout.backend.integrates_rates and not layout.stage.declared.step
    for _ in range(_MAX_STEP_REFINEMENTS if has_automatic_step else 0):
        problem, vectors = estimate.problem, estimate.vector[None]
        finer_stage = replace(layout.stage, step_s=layout.step_s / 3)
        layout = ParameterLayout(layout.scenario, finer_stage, layout.interval_s, layout.prior_std)
        finer_errors = LeastSquaresProblem(layout, problem.windows).compute_errors(vectors)
        change = np.abs(finer_errors - problem.compute_errors(vectors)).max(axis=(0, 1))
        if (change < _STEP_TOLERANCE * problem.signal_std).all():
            break
        estimate = estimate_parameters(layout, segments, horizon_s, global_search, warm_start)
    return estimate


def estimate_parameters(
    layout: ParameterLayout,
    segments: list[LogSegment],
    horizon_s: float | None,
    global_search: bool = False,
    warm_start: Estimate | None = None,
) -> Estimate:
    """Without `global_search`, the solver starts only from `warm_start`, or else the scenario's values."""
    budget_s, max_window_s = compute_budget_s(layout), compute_max_window_s(layout, segments)
    full_length_s = min(max(segment.duration_s for segment in segments), max_window_s)

    def fit_windows(window_s: float, previous: Estimate | None) -> Estimate:
        windows = sample_windows(split_windows(segments, min(window_s, max_window_s)), budget_s)
        problem = LeastSquaresProblem(layout, windows)
        if previous:
            problem.error_std = previous.problem.error_std.copy()
            vector = problem.minimize_cost(problem.space.pack_values(previous.values), 30)
        else:
            is_cheap = layout.backend.integrates_rates and problem.simulation.readings.size < 20_000
            vector = problem.run_multistart(problem.space.guess, global_search * (4 if is_cheap else 1))
        for _ in range(2):
            problem.update_weights(vector)
            vector = problem.minimize_cost(vector, 30)
        return Estimate(problem, vector, math.inf if window_s >= full_length_s else window_s)

    if horizon_s:
        return fit_windows(horizon_s, None)
    window_s = compute_min_window_s(layout, segments)
    free_run = fit_windows(math.inf, warm_start) if can_run_free(layout, segments, global_search) else None
    if free_run and (free_run.misfit < GOOD_MISFIT or not global_search):
        return free_run
    # Short windows converge from a poor guess, and an unstable plant cannot diverge within them.
    best = shortest = fit_windows(window_s, warm_start)
    # Short windows hide model error, so a stable plant's windows are always extended to the full length.
    is_stable = free_run and _is_stable(layout, shortest.build_rows()[0])
    while window_s < full_length_s:
        longer = fit_windows(window_s := 4 * window_s, best)
        if not is_stable and longer.misfit > max(1.5 * shortest.misfit, 0.002):
            break
        best = longer
    return min(free_run, best, key=lambda estimate: estimate.misfit) if free_run else best


def can_run_free(layout: ParameterLayout, segments: list[LogSegment], global_search: bool = False) -> bool:
    if global_search:
        windows = split_windows(segments, math.inf)[:1]
    else:  # Reliable values also reveal instability later in a log, such as a pendulum's after swing-up.
        window_s = compute_min_window_s(layout, segments)
        windows = sample_windows(split_windows(segments, window_s), 16 * window_s)
    space = DecisionSpace(layout, windows)
    return _is_stable(layout, space.build_rows(space.guess[None])[0])


def _is_stable(layout: ParameterLayout, value_rows: Doubles) -> bool:
    """Whether the plant, linearized at the initial state of each row, is asymptotically stable."""
    estimator = layout.get_jacobian_estimator(len(value_rows))
    with np.errstate(all="ignore"):
        episodes = layout.build_episodes(value_rows)
        stencil = estimator.evaluate_stencil(episodes.parameters, estimator.build_start_point(episodes))
        try:
            transitions = stencil.compute_jacobian(stencil.next_state)[:, :, : estimator.state_count]
        except DerivativeError:  # Stability is unknown, so short windows are the safe choice.
            return False
    return bool(np.abs(np.linalg.eigvals(transitions)).max(initial=0) < 1 - 1e-7)
