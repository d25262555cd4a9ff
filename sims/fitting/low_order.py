"""For a scenario without a plant, identifies a low-order transfer function with dead time per path."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...plant.errors import InputError
from ...plant.log_loader import Log, get_sensor_key
from ...plant.parsing.field_types import compute_midpoint, compute_width
from ...plant.scenario.loader import build_scenario
from ...plant.scenario.root_model import Scenario
from .estimation import build_layout, build_segments, estimate_parameters
from .initial_estimate import estimate_first_order
from .measured_disturbances import find_disturbance_sensors
from .scenario_changes import round_significant
from .windows import LogSegment, split_log_segments

_FIRST_ORDER, _SECOND_ORDER, _INTEGRATING = "first order", "second order", "integrating"
_DENOMINATORS = {
    _FIRST_ORDER: "({0}_lag * s + 1)",
    _SECOND_ORDER: "(({0}_lag * s + 1) * ({0}_lag2 * s + 1))",
    _INTEGRATING: "(s * ({0}_lag * s + 1))",
}
# A form replaces the best one so far if its RMSE is below this multiple. Extra parameters must reduce it.
_MAX_RMSE_RATIOS = {_SECOND_ORDER: 0.85, _INTEGRATING: 1 / 0.85}
_MIN_EFFECT_FRACTION = 0.02  # Of `signal_std`.


@dataclass
class _OutputModel:
    form: str
    offset_term: str  # The part of the formula that does not depend on an input.
    paths: dict[str, tuple[str, str]] = field(default_factory=dict)  # By input: (parameter prefix, term).
    parameters: dict[str, dict[str, Any]] = field(default_factory=dict)  # As in the scenario's YAML.
    rmse: float = np.inf
    dropped_inputs: list[str] = field(default_factory=list)

    @property
    def max_lag_s(self) -> float:
        return float(max(self.parameters[f"{prefix}_lag"]["value"] for prefix, _ in self.paths.values()))

    def drop_insignificant_paths(self) -> None:
        """Such a path fits noise, and with a long lag its gain is arbitrary."""
        for prefix, _ in map(self.paths.pop, self.dropped_inputs):
            for suffix in ("gain", "lag", "lag2", "delay"):
                self.parameters.pop(f"{prefix}_{suffix}", None)


def identify_model(placeholder: Scenario, logs: list[Log]) -> tuple[Scenario, list[str]]:
    """Return the scenario with transfer functions whose parameters are marked `fit`, and notes."""
    segments = split_log_segments(placeholder, logs)
    references = _find_operating_point(placeholder, segments)
    disturbance_sensors = find_disturbance_sensors(placeholder).values()
    outputs = [name for name in placeholder.sensors if name not in disturbance_sensors]
    for name in outputs:
        key = get_sensor_key(placeholder, name)
        if not any(key in log.signals for log in logs):
            raise InputError(f"no log has a column for {name}, so it can have no model; set `log.{key}`")
    best: dict[str, _OutputModel] = {}
    duration_s = max(segment.duration_s for segment in segments)
    for form in _DENOMINATORS:
        eligible = [name for name in outputs if form != _INTEGRATING or best[name].max_lag_s > duration_s / 2]
        if form == _INTEGRATING and not eligible:
            continue
        models = {name: _initialize_model(placeholder, segments, references, name, form) for name in outputs}
        for name, model in models.items() if form == _SECOND_ORDER else ():
            _split_dead_time(best[name], model)
        _fit_models(placeholder, logs, models)
        for name in eligible:
            if name not in best or models[name].rmse < _MAX_RMSE_RATIOS[form] * best[name].rmse:
                best[name] = models[name]
    notes = [f"{name} is modelled as {model.form} with dead time" for name, model in best.items()]
    constant_inputs = [name for name in placeholder.actuators if name not in references]
    notes += [f"{name} is constant, so the model omits it" for name in constant_inputs]
    for name, model in best.items():
        notes += [f"{name} does not respond to {source}; path omitted" for source in model.dropped_inputs]
        model.drop_insignificant_paths()
    return _build_scenario(placeholder, best), notes


def _split_dead_time(first_order: _OutputModel, second_order: _OutputModel) -> None:
    """A first-order fit absorbs a second lag into its dead time, so initialize `lag2` from that."""
    for name, fitted in first_order.parameters.items():
        second_order.parameters[name]["value"] = fitted["value"] * (0.3 if name.endswith("_delay") else 1)
        if name.endswith("_delay"):
            lag = second_order.parameters[name.removesuffix("delay") + "lag2"]
            lag["value"] = max(fitted["value"], 4 * lag["fit"][0])


def _find_operating_point(scenario: Scenario, segments: list[LogSegment]) -> dict[str, float]:
    """Return the reference level of each input that excites the plant."""
    references, inputs = {}, np.concatenate([segment.inputs for segment in segments])
    for values, name in zip(inputs.T, (*scenario.actuators, *scenario.disturbances), strict=True):
        values, actuator = values[np.isfinite(values)], scenario.actuators.get(name)
        initial = compute_midpoint(actuator.start_range if actuator else scenario.disturbances[name].range)
        if len(values) and np.ptp(values):
            references[name] = round_significant(np.clip(initial, values.min(), values.max()), 4)
        elif actuator and values[0] != initial:
            references[name] = initial
    if not references:
        raise InputError("no actuator moves in the logs or differs from its `start`, so there is no response")
    return references


def _initialize_model(
    scenario: Scenario, segments: list[LogSegment], references: dict[str, float], sensor_name: str, form: str
) -> _OutputModel:
    input_names, sensor = [*scenario.actuators, *scenario.disturbances], scenario.sensors[sensor_name]
    by_column = {input_names.index(name): reference for name, reference in references.items()}
    sensor_column = list(scenario.sensors).index(sensor_name)
    guess = estimate_first_order(segments, sensor_column, by_column, form == _INTEGRATING)
    duration_s, width = max(segment.duration_s for segment in segments), compute_width(sensor.range)
    output = str(sensor.reads.term)
    model = _OutputModel(form, f"{output}_offset")

    def add_parameter(name: str, value: float, low: float, high: float) -> None:
        value, low, high = (round_significant(number, 4) for number in (np.clip(value, low, high), low, high))
        model.parameters[name] = {"value": value, "fit": [low, high]}

    add_parameter(model.offset_term, guess.offset, guess.offset - width, guess.offset + width)
    model.parameters[model.offset_term]["per_log"] = True
    if form == _INTEGRATING:
        # The drift is the output's rate of change with all inputs at their references.
        max_drift = 10 * (guess.output_range / duration_s + abs(guess.drift))
        add_parameter(f"{output}_drift", guess.drift, -max_drift, max_drift)
        model.offset_term += f" + {output}_drift / s"
    for (name, level), (gain, lag_s, delay_s, amplitude) in zip(references.items(), guess.paths, strict=True):
        prefix = f"{output}_{name}" if len(references) > 1 else output
        typical_gain = guess.output_range / (amplitude or 1) / (duration_s if form == _INTEGRATING else 1)
        max_gain = 20 * max(abs(gain), typical_gain) or 1
        add_parameter(f"{prefix}_gain", gain, -max_gain, max_gain)
        for suffix in ("lag", "lag2") if form == _SECOND_ORDER else ("lag",):
            add_parameter(f"{prefix}_{suffix}", lag_s, scenario.period / 4, 20 * duration_s)
        add_parameter(f"{prefix}_delay", delay_s, 0, duration_s / 3)
        shifted = f"({name} {'-' if level > 0 else '+'} {abs(level):g})" if level else name
        term = f"{prefix}_gain * exp(-{prefix}_delay * s) / {_DENOMINATORS[form].format(prefix)} * {shifted}"
        model.paths[name] = prefix, term
    return model


def _fit_models(placeholder: Scenario, logs: list[Log], models: dict[str, _OutputModel]) -> None:
    """Update each model's parameter values, `rmse` and `dropped_inputs`."""
    layout = build_layout(_build_scenario(placeholder, models), logs)
    estimate = estimate_parameters(layout, build_segments(layout, logs), np.inf)
    simulation, rmse = estimate.problem.simulation, estimate.problem.compute_rmse(estimate.vector)
    for sensor_name, model in models.items():
        column, effects = list(placeholder.sensors).index(sensor_name), {}
        for name, (prefix, _) in model.paths.items():
            value_rows = estimate.build_rows(2)
            value_rows[1, :, estimate.targets[f"{prefix}_gain"].slot] = 0
            change = np.diff(simulation.compute_errors(value_rows), axis=0)[0]
            effects[name] = change[simulation.has_reading[:, column], column].std()
        model.rmse, signal_std = rmse[column], estimate.problem.signal_std[column]
        min_effect = min(model.rmse / 2, _MIN_EFFECT_FRACTION * signal_std, max(effects.values()))
        model.dropped_inputs = [name for name, effect in effects.items() if effect < min_effect]
        for name, parameter in model.parameters.items():
            parameter["value"] = estimate.values[estimate.targets[name].get_key(0)]


def _build_scenario(placeholder: Scenario, models: dict[str, _OutputModel]) -> Scenario:
    transfer, parameters = {}, {}
    for name, model in models.items():
        terms = [model.offset_term, *(term for _, term in model.paths.values())]
        transfer[str(placeholder.sensors[name].reads.term)] = " + ".join(terms)
        parameters.update(model.parameters)
    document = placeholder.document.apply_changes({"plant": None})
    return build_scenario(document.apply_changes({"parameters": parameters, "plant": {"transfer": transfer}}))
