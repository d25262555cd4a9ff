"""The JSON structure of a shadow summary and a replay summary. A `*_share` is a fraction of the cycles."""

from typing import TypedDict


class ShadowSensor(TypedDict):
    unit: str
    lowest: float | None  # None if no reading was valid.
    highest: float | None
    readable_share: float
    changing_share: float
    in_range_share: float | None
    in_envelope_share: float | None  # None if the sensor has no training envelope.
    in_operate_share: float | None  # None if it has no operate limits.


class ShadowGoal(TypedDict):
    unit: str
    mean_error: float | None  # Mean absolute error under the existing controller.
    tolerance: float


class CommandDifference(TypedDict):
    """The absolute difference between two controllers' commands. None if no cycle could be compared."""

    unit: str
    mean_difference: float | None
    largest_difference: float | None


class ShadowActuator(CommandDifference):
    """`present_*` describes the existing controller. A `*_move` is the mean absolute change per period."""

    present_mean: float | None
    policy_mean: float | None
    present_move: float | None
    policy_move: float | None


class ShadowTiming(TypedDict):
    """Wall-clock seconds, and then cycle counts."""

    period_s: float
    median_s: float
    p99_s: float
    longest_s: float
    read_p99_s: float
    latest_wake_s: float
    skipped: int
    unanswered: int
    policy_late_or_failed: int


class ShadowSummary(TypedDict):
    cycles: int
    seconds: float
    sensors: dict[str, ShadowSensor]
    goals: dict[str, ShadowGoal]
    actuators: dict[str, ShadowActuator]
    timing: ShadowTiming
    unwatched: list[str]  # Sensors with no freeze detection.
    clear_share: float  # Cycles with no alarm.
    concerns: list[str]
    caveat: str


class ReplayMismatch(TypedDict):
    cycle: int
    column: str
    recorded: str
    replayed: str
    corrected_rule: str | None  # The fault whose guard rule has changed since the recording, if any.


class RecordedTrip(TypedDict):
    cycle: int
    elapsed_s: float
    cause: str


class ReplaySummary(TypedDict):
    cycles: int
    reproduced: int
    different: int
    undecided: int  # Cycles between a gap in the recording and the next checkpoint.
    first_difference: ReplayMismatch | None
    trips: list[RecordedTrip]
    other: dict[str, CommandDifference] | None  # By actuator, if another policy was compared.
