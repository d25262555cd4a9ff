"""A scenario with no `plant` yet, which is still enough to talk to equipment and to read logs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..parsing.base_model import Document
from .loader import build_scenario, read_scenario_document
from .root_model import Scenario


class _PlaceholderScenario(Scenario):
    """Each sensor reads a plant output of its own name, which never moves."""


def load_signals(source: str | Path | Scenario, changes: Mapping[str, Any] | None = None) -> Scenario:
    """As `load_scenario`, but `plant` and the sensors' `reads` may be left out."""
    document = source.document if isinstance(source, Scenario) else read_scenario_document(source)
    document = document.apply_changes(changes or {})
    return build_scenario(document) if document.data.get("plant") else _build_placeholder(document)


def has_no_plant(scenario: Scenario) -> bool:
    return isinstance(scenario, _PlaceholderScenario)


def _build_placeholder(document: Document) -> Scenario:
    declared = document.data.get("sensors")
    sensors = (
        {name: sensor for name, sensor in declared.items() if isinstance(sensor, dict)}
        if isinstance(declared, dict)
        else {}
    )
    reads = {name: {"reads": name} for name, sensor in sensors.items() if "reads" not in sensor}
    sections = [document.data.get(part) for part in ("actuators", "disturbances")]
    inputs = [name for section in sections if isinstance(section, dict) for name in section]
    outputs = [str(sensor.get("reads", name)) for name, sensor in sensors.items()]
    states = {name: 0 for name in outputs if name not in inputs} or {"unused": 0}
    changes = {"sensors": reads, "plant": {"states": states, "rates": states}}
    return build_scenario(document.apply_changes(changes), _PlaceholderScenario)
