"""Rejects a user's `key.path` changes that would have no effect, which are usually misspellings."""

from collections.abc import Mapping
from typing import Any

from ..errors import format_unknown_name
from ..expressions import Expression
from ..parsing.base_model import Document, SectionModel
from .root_model import Scenario
from .validation import iter_output_expressions


def require_effective_changes(original: Document, changed: Scenario, changes: Mapping[str, Any]) -> None:
    for dotted_key, value in changes.items():
        if value is None:
            _require_removable(original, changed, dotted_key)
    if changed.plant.code:  # Parameters reach the code by name, and are checked there.
        return
    declared, used = original.data.get("parameters") or {}, _list_used_names(changed)
    for name in changed.parameters:
        if name not in declared and name not in used and not (changed.plant.model and "." in name):
            problem = f"no expression uses it: {format_unknown_name('parameter', name, declared)}"
            raise changed.make_error(("parameters", name), problem)


def _list_used_names(scenario: Scenario) -> set[str]:
    """The names in every expression about the plant."""
    plant = scenario.plant
    terms: list[object] = [*plant.define.values(), *plant.rates.values(), *plant.start_values.values()]
    terms += [expression for _, expression in iter_output_expressions(scenario)]
    terms += [expression for loop in plant.loops.values() for expression in (loop.measures, loop.setpoint)]
    terms += plant.transfer.values()
    return {name for term in terms if isinstance(term, Expression) for name in term.names}


def _require_removable(original: Document, changed: Scenario, dotted_key: str) -> None:
    """A key that the file lacks may be removed only if it is a valid key of its section."""
    *parents, key = dotted_key.split(".")
    section: Any = changed
    data: Any = original.data
    for part in parents:
        section, data = _get_child(section, part), _get_child(data, part)
    if isinstance(data, dict) and key in data:
        return
    if isinstance(section, SectionModel) and key not in type(section).model_fields:
        raise changed.make_error((*parents, key), format_unknown_name("key", key, type(section).model_fields))
    if isinstance(section, dict) and isinstance(data, dict):
        raise changed.make_error(
            (*parents, key), f"cannot be removed: {format_unknown_name('entry', key, data)}"
        )


def _get_child(section: Any, key: str) -> Any:
    if isinstance(section, list | tuple):
        return section[int(key)] if key.isdecimal() and int(key) < len(section) else None
    return (
        vars(section) if isinstance(section, SectionModel) else section if isinstance(section, dict) else {}
    ).get(key)
