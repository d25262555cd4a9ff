"""The supervisor's memory as JSON, so that a replay can resume after missing rows."""

from typing import Any

import numpy as np

from .checkpoint_keys import get_checkpoint_key

CHECKPOINT_INTERVAL_CYCLES = 5000


def serialize_memory(memory: Any) -> Any:
    if isinstance(memory, np.ndarray):
        return {"type": memory.dtype.name, "values": memory.tolist()}
    if isinstance(memory, tuple):
        fields = memory._asdict().items()  # type: ignore[attr-defined]
        return {get_checkpoint_key(name): serialize_memory(value) for name, value in fields}
    return memory


def restore_memory(saved: Any, initial: Any) -> Any:
    """`initial` is the same supervisor's initial memory. It supplies the fields that `saved` lacks."""
    if isinstance(initial, np.ndarray):
        return np.array(saved["values"], saved["type"]).reshape(initial.shape)
    if isinstance(initial, tuple):
        fields = [(get_checkpoint_key(name), value) for name, value in initial._asdict().items()]  # type: ignore[attr-defined]
        return type(initial)(
            *(restore_memory(saved[name], default) if name in saved else default for name, default in fields)
        )
    return saved


def migrate_format_1(saved: list[Any]) -> dict[str, Any]:
    """Format 1 stored fields by position, and the cycle numbers of past events instead of their ages."""

    def map_fields(names: str, values: list[Any] | None) -> dict[str, Any]:
        return dict(zip(names.split(), values, strict=True)) if values else {}

    def create_array(values: Any) -> Any:
        return serialize_memory(np.asarray(values, np.int64))

    memory = map_fields("cycle mode guard link policy fallback switches", saved)
    mode = map_fields(
        "state cause since claiming requesting demoted locked quiet rides fallbacks", memory["mode"]
    )
    since, rides, fallbacks = (
        memory["cycle"] - 1 - np.array(mode[key]["values"]) for key in ("since", "rides", "fallbacks")
    )
    streak = np.cumprod(rides[:, ::-1] == np.arange(rides.shape[1]), axis=1).sum(axis=1)
    mode |= {
        "age": create_array(since),
        "ride_streak": create_array(streak),
        "fallback_ages": create_array(fallbacks),
    }
    guard = map_fields("sensors setpoint values rate strange applied travel", memory["guard"])
    guard |= {
        "sensors": map_fields("good age still commands", guard["sensors"]),
        "setpoints": {"in_use": guard["setpoint"]},
    }
    link = map_fields(
        "applied counter unbroken stopped refusals disagreements overruns astray", memory["link"]
    )
    return memory | {
        "mode": mode,
        "guard": guard,
        "link": link,
        "switches": map_fields("dwell sent", memory["switches"]) or None,
    }
