"""The status as Prometheus metrics. User-defined names appear only as label values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .status_types import ServedStatus

NAN = float("nan")


class LoopMetrics(Collector):
    def __init__(self, get_status: Callable[[], ServedStatus | None]) -> None:
        self._get_status = get_status

    def collect(self) -> Iterator[Metric]:
        if (status := self._get_status()) is None:
            return
        timing, signals, actuators = status["timing"], status["signals"], status["actuators"]
        gauges = {
            "last_cycle_timestamp_seconds": ("When the last cycle ended", status["cycle_time"]),
            "authority_ratio": ("0 is the baseline alone, 1 as accepted", status["authority"]),
            "period_seconds": ("The period, in real time", timing["period_s"]),
            "cycle_median_seconds": ("Read, decision and write, over recent cycles", timing["median_s"]),
            "cycle_longest_seconds": ("The longest recent cycle", timing["longest_s"]),
            "wake_latest_seconds": ("The longest recent wake-up delay", timing["latest_wake_s"]),
        }
        for name, (help_text, value) in gauges.items():
            yield GaugeMetricFamily(f"bumpless_{name}", help_text, value)
        counters = {
            "trips": ("Trips in this run", status["trips"]),
            "skipped_cycles": ("Slots missed", status["skipped_cycles"]),
            "limited_cycles": (
                "Cycles on which a range or rate limit changed a command",
                status["limited_cycles"],
            ),
            "unrecorded_cycles": ("Cycles missing from the recording", status["unrecorded_cycles"]),
            "rejected_requests": (
                "Requests with a wrong token, origin or host, since the page started",
                status["rejected_requests"],
            ),
        }
        for name, (help_text, count) in counters.items():
            yield CounterMetricFamily(f"bumpless_{name}", help_text, count)
        states, alarms = status["states"].items(), status["alarms"]
        yield _build_family("policy_info", "The policy in the loop", ["policy"], [(status["policy"], 1)])
        yield _build_family(
            "state",
            "1 for the current state",
            ["state"],
            [(name, name == status["state"]) for name, _ in states],
        )
        yield _build_family("cycles_total", "Cycles by state", ["state"], list(states))
        yield _build_family(
            "alarm_active",
            "1 while the alarm is active",
            ["alarm"],
            [(alarm["text"], alarm["active"]) for alarm in alarms],
        )
        yield _build_family(
            "alarm_cycles_total",
            "Cycles by alarm",
            ["alarm"],
            [(alarm["text"], alarm["cycles"]) for alarm in alarms],
        )
        values: dict[str, tuple[str, Sequence[Mapping[str, Any]], str]] = {
            "measured": ("A reading; NaN if bad", signals, "value"),
            "setpoint": (
                "A goal's setpoint, as read",
                [signal for signal in signals if signal["setpoint"] is not None],
                "setpoint",
            ),
            "setpoint_in_use": ("The setpoint that the controllers follow", status["setpoints"], "in_use"),
            "applied": ("The command that the equipment applies", actuators, "applied"),
            "requested": (
                "The active controller's command before limiting; in shadow, the policy's",
                actuators,
                "requested",
            ),
        }
        for name, (help_text, entries, key) in values.items():
            yield _build_family(
                name,
                help_text,
                ["signal", "unit"],
                [(entry["name"], entry["unit"], entry[key]) for entry in entries],
            )
        distances = [
            (signal["name"], signal["unit"], limit, distance)
            for signal in signals
            for limit, span, distance in (
                ("operate", signal["operate"], signal["to_operate"]),
                ("trip", signal["trip"], signal["to_trip"]),
            )
            if span
        ]
        yield _build_family(
            "limit_distance", "Negative beyond the limit", ["signal", "unit", "limit"], distances
        )


def _build_family(name: str, help_text: str, labels: list[str], samples: list[Any]) -> Metric:
    family_class = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = family_class(f"bumpless_{name}", help_text, labels=labels)
    for *values, value in samples:
        family.add_metric(values, NAN if value is None else float(value))
    return family
