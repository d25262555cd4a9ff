"""Logged signals, bound to a scenario's names and converted to its units."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from .array_types import FloatArray, Mask
from .errors import InputError, format_unknown_name
from .log_recording import RecordedCycles
from .parsing.field_types import compute_width, format_seconds
from .scenario.dynamics import Disturbance
from .scenario.root_model import Scenario
from .scenario.signals import RANGE_MARGIN_FRACTION, Actuator, Sensor
from .tables.columns import SignalColumns, find_matches
from .tables.outages import find_sentinels
from .tables.reader import Table, split_unit
from .units import get_conversion

MIN_ROWS = 8
_TIME_SETTING_KEYS = ("time", "time_format")
_DEFAULT_LOOKBACK_PERIODS = 200


@dataclass(frozen=True)
class Log:
    """Signals on one time axis. Inputs are zero-order held between rows. A missing value is NaN."""

    name: str
    time: FloatArray  # Seconds from the first row, increasing.
    signals: dict[str, FloatArray]  # Inputs are keyed by name, sensors by `get_sensor_key`.
    is_mid_run: bool = False  # Taken from a running plant, so the scenario's start values do not apply.
    notes: list[str] = field(default_factory=list)
    invalid: dict[str, Mask] = field(default_factory=dict)  # Rows that end an input's zero-order hold.


def get_sensor_key(scenario: Scenario, name: str) -> str:
    """A sensor's key in `Log.signals` and under `log`: its name, unless an input has that name too."""
    return f"measured.{name}" if name in scenario.actuators or name in scenario.disturbances else name


def read_logs(scenario: Scenario, paths: Iterable[str | Path], columns: Mapping[str, str] = {}) -> list[Log]:
    """Each path is a table, a recording or a directory of recordings. `columns` overrides `scenario.log`."""
    choices = [*_TIME_SETTING_KEYS, *_get_signals(scenario)]
    for name in scenario.log:
        if name not in choices:
            raise scenario.make_error(("log", name), format_unknown_name("signal", name, choices))
    for name in columns:
        if name not in choices:
            raise InputError(format_unknown_name("signal", name, choices))
    logs, labels = [], {**scenario.log, **columns}
    for path in map(Path, paths):
        if path.is_dir():
            metadata_paths = sorted([*path.glob("recording.json"), *path.glob("*/recording.json")])
            if not metadata_paths:
                raise InputError(f"{path} is a directory with no recording in it; name the log files")
            logs += [
                _read_recording_log(scenario, metadata_path.parent, "cycles-*.csv", labels)
                for metadata_path in metadata_paths
            ]
        elif path.match("cycles-*.csv") and path.with_name("recording.json").exists():
            logs.append(_read_recording_log(scenario, path.parent, path.name, labels))
        else:
            logs.append(_read_table_log(scenario, path, labels))
    return logs


def _get_signals(scenario: Scenario) -> dict[str, Disturbance | Actuator | Sensor]:
    sensors = {get_sensor_key(scenario, name): sensor for name, sensor in scenario.sensors.items()}
    return {**scenario.disturbances, **scenario.actuators, **sensors}


def _read_table_log(scenario: Scenario, path: Path, declared_labels: dict[str, str]) -> Log:
    specs = _get_signals(scenario)
    labels = {name: declared_labels.get(name, name) for name in specs}
    time_label = declared_labels.get("time", "")
    columns = SignalColumns(path, labels.values(), time_label, "log")
    for name in scenario.sensors.keys() & scenario.disturbances.keys():
        # A log holds measurements, so one column under a shared name is the sensor's.
        if (
            (key := get_sensor_key(scenario, name)) not in declared_labels
            and key not in columns
            and labels[name] in columns
        ):
            labels[key] = labels.pop(name)
    signals, invalid, notes = {}, {}, []
    for name, label in labels.items():
        if label in columns:
            try:
                signals[name] = columns.read_values(label, specs[name].unit)
            except ValueError as error:
                raise columns.table.make_error(
                    f"{name}: {error}. Under `log`, `COLUMN [UNIT]` overrides a header's unit"
                ) from None
            if not isinstance(specs[name], Sensor) or scenario.disturbances:  # A sensor may measure one.
                invalid[name] = columns.find_invalid_rows(label)
            if bad_count := columns.count_bad_quality_rows(label):
                notes.append(f"left out {bad_count:,} of the values of {name}, whose quality is not good")
        elif name in declared_labels or name in scenario.actuators:
            raise _make_missing_column_error(columns.table, name, label)
    time = columns.read_time(scenario.period, declared_labels.get("time_format"))
    if time is None and time_label:
        raise _make_missing_column_error(columns.table, "time", time_label)
    if time is None:
        time = np.arange(len(columns.table.lines), dtype=float) * scenario.period
        notes.append(f"no time column, so rows count as {format_seconds(scenario.period)} apart")
    return _clean_log(scenario, Log(str(path), time, signals, notes=notes, invalid=invalid))


def _make_missing_column_error(table: Table, name: str, label: str) -> InputError:
    if not table.has_header:
        return table.make_error(
            f"has no header, so give its {len(table.labels)} columns by number, counted from 1: "
            f"`log: {{time: 1, {name if name != 'time' else 'SIGNAL'}: 2}}`"
        )
    choices = [candidate for candidate in table.labels if candidate]
    return table.make_error(
        f"{format_unknown_name('column', label, choices)}. Name the right one as `log.{name}`"
    )


def _read_recording_log(
    scenario: Scenario, directory: Path, pattern: str, declared_labels: dict[str, str]
) -> Log:
    cycles, specs = RecordedCycles(directory, pattern), _get_signals(scenario)
    labels, notes = _bind_recorded_columns(scenario, directory, cycles, declared_labels)
    lookback_s = scenario.episode or _DEFAULT_LOOKBACK_PERIODS * scenario.period
    signals = {}
    for name, label in labels.items():
        spec = specs[name]
        values, unit = cycles.read_signal(label, spec if isinstance(spec, Sensor) else None, lookback_s)
        try:
            scale, offset = get_conversion(unit, spec.unit)
        except ValueError as error:
            raise InputError(f"{directory}: {name}: {error}") from None
        signals[name] = values * scale + offset
    time, read_column = cycles.time.copy(), cycles.read_column
    if any(actuator.brake for actuator in scenario.actuators.values()):
        # While no controller is active the brakes are engaged, which the logged commands do not show.
        command_changes = np.diff([signals[name] for name in scenario.actuators], prepend=np.nan)
        is_unchanged = (command_changes == 0).all(axis=0)
        time[is_unchanged & (read_column("wrote") * read_column("granted") == 0)] = np.nan
    name = str(directory if "*" in pattern else directory / pattern)
    invalid = {key: np.isnan(values) for key, values in signals.items()}
    return _clean_log(scenario, Log(name, time, signals, True, [*notes, *cycles.notes], invalid))


def _bind_recorded_columns(
    scenario: Scenario, directory: Path, cycles: RecordedCycles, declared_labels: dict[str, str]
) -> tuple[dict[str, str], list[str]]:
    """Return each signal's column, and notes. A label declared for tables falls back to the name."""
    commands = {name: f"readback.{name}" for name in cycles.actuator_units}
    readings = {name: f"measured.{name}" for name in cycles.sensor_units}
    other_columns = {label: label for label in cycles.labels if "." in label}
    labels, specs = {}, _get_signals(scenario)
    for key, spec in specs.items():
        name = key.removeprefix("measured.")
        own_kind, other_kind = (readings, commands) if isinstance(spec, Sensor) else (commands, readings)
        searches = [
            (declared_labels[key], kind)
            for kind in (own_kind, other_kind, other_columns)
            if key in declared_labels
        ]
        searches.append((name, own_kind))
        if isinstance(spec, Disturbance) and name not in scenario.sensors:
            searches.append((name, readings))
        for label, kind in searches:
            if len(matches := find_matches(list(kind), label)) == 1:
                labels[key] = list(kind.values())[matches[0]]
                break
    bound_names = {label.partition(".")[2] for label in labels.values()}
    unbound_names = [name for name in commands | readings if name not in bound_names]
    for key in specs:
        if key not in labels and (key in scenario.actuators or (key in declared_labels and unbound_names)):
            problem = format_unknown_name(
                "signal", split_unit(declared_labels.get(key, key))[0], commands | readings
            )
            raise InputError(f"{directory}: {problem}. Name the recorded signal as `log.{key}`")
    return labels, [
        f"the recorded actuator {name} is no input of the scenario; to use it, say `log.INPUT: {name}`"
        for name in unbound_names
        if name in commands
    ]


def _clean_log(scenario: Scenario, log: Log) -> Log:
    """Sort the rows, merge duplicate times, and replace out-of-range and sentinel values with NaN."""
    has_time = np.isfinite(log.time)
    time, time_indices = np.unique(log.time[has_time], return_inverse=True)
    signals, invalid, notes, specs = {}, {}, list(log.notes), _get_signals(scenario)
    for name, values in log.signals.items():
        values, spec = values[has_time], specs[name]
        if isinstance(spec, Disturbance) or getattr(spec, "wraps", False):  # Its range is no physical bound.
            is_outside, reason = find_sentinels(values), "far from its other values"
        else:
            (low, high), margin = spec.range, RANGE_MARGIN_FRACTION * compute_width(spec.range)
            is_outside = (values < low - margin) | (values > high + margin)
            reason = f"outside its range [{low:g}, {high:g}]"
        if is_outside.any():
            reason += f", such as {values[is_outside.argmax()]:g}"
            if is_outside.sum() > 0.2 * np.isfinite(values).sum():
                raise InputError(
                    f"{log.name}: {name} is often {reason}; widen the range, "
                    f"or give the column's unit as `log.{name}: COLUMN [UNIT]`"
                )
            notes.append(f"left out {is_outside.sum()} of the values of {name} as {reason}")
            values = np.where(is_outside, np.nan, values)
        is_invalid = (is_outside | log.invalid[name][has_time]) if name in log.invalid else is_outside
        invalid[name] = np.bincount(time_indices[is_invalid], minlength=len(time)) > 0
        is_finite = np.isfinite(values)
        if is_finite.sum() < (MIN_ROWS if isinstance(spec, Sensor) else 1):
            problem = f"only {is_finite.sum()} rows have both a time and a number for {name}"
            raise InputError("; ".join([f"{log.name}: {problem}", *log.notes]))
        if 0.5 < is_finite.mean() < 1 and not log.is_mid_run:
            notes.append(f"{name} is missing from {(~is_finite).sum():,} of its {len(is_finite):,} rows")
        signals[name] = np.full(len(time), np.nan)
        signals[name][time_indices[is_finite]] = values[is_finite]
    missing_sensors = [key for key, spec in specs.items() if isinstance(spec, Sensor) and key not in signals]
    if len(missing_sensors) == len(scenario.sensors):
        raise InputError(
            f"{log.name}: has no column for any sensor; name one as `log.{missing_sensors[0]}: COLUMN`"
        )
    if len(time) < MIN_ROWS:
        raise InputError(f"{log.name}: has only {len(time)} different times")
    if not 0.1 < (median_step_s := float(np.median(np.diff(time)))) / scenario.period < 10:
        notes.append(
            f"its rows are {format_seconds(median_step_s)} apart; if not, say `log.time: COLUMN [UNIT]`"
        )
    notes += [f"no column for the sensor {name}" for name in missing_sensors]
    return Log(log.name, time - time[0], signals, log.is_mid_run, notes, invalid)
