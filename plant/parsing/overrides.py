"""Sets a `key.path` in a document's data, as `--set` and a stage's `overrides` do."""

from typing import Any

# Keys in these sections are themselves dotted (`load.mass`), so the path alone cannot say where they end.
_DOTTED_SECTIONS = ("parameters", "start")
_PARAMETER_KEYS = ("value", "vary", "fit", "per_log", "unit")


def assign_key_path(section: Any, parts: list[str], value: Any, parent_path: tuple[str, ...] = ()) -> None:
    """Sections merge, and None removes a key. Raises ValueError or IndexError if a list has no such entry."""
    if parent_path == ("log",):
        parts = [".".join(parts)]
    elif (
        parent_path
        and parent_path[-1] in _DOTTED_SECTIONS
        and len(parts) > 1
        and _is_dotted_key(section, parts)
    ):
        parts = [".".join(parts[:2]), *parts[2:]]
    path = (*parent_path, parts[0])
    key: Any = int(parts[0]) if isinstance(section, list) else parts[0]
    current = section[key] if isinstance(section, list) else section.get(key)
    if len(parts) > 1:
        if not isinstance(current, dict) and not (isinstance(current, list) and parts[1].isdecimal()):
            section[key] = _expand_shorthand(path, current)
        assign_key_path(section[key], parts[1:], value, path)
    elif isinstance(value, dict) and isinstance(current, dict) and "type" not in value:
        for inner_key, item in value.items():
            assign_key_path(current, [inner_key], item, path)
    elif value is None and isinstance(section, dict):
        section.pop(key, None)
    else:
        section[key] = value


def _is_dotted_key(section: Any, parts: list[str]) -> bool:
    """Under an existing entry, the next part is one of that entry's keys, so a misspelling is rejected."""
    return ".".join(parts[:2]) in section or (parts[0] not in section and parts[1] not in _PARAMETER_KEYS)


def _expand_shorthand(path: tuple[str, ...], shorthand: Any) -> Any:
    """Return the mapping that `shorthand` abbreviates at `path`."""
    if shorthand is None:
        return {}
    match path:
        case (*_, "parameters", _):
            return {"vary" if isinstance(shorthand, list) else "value": shorthand}
        case ("plant", "states", _):
            return {"start": shorthand}
        case ("derived", _):
            return {"value": shorthand}
        case ("series",):
            return {"file": shorthand}
        case ("baseline" | "fallback",):
            return {"type": shorthand}
        case ("training", "authority") | ("accept", "travel"):
            return {"*": shorthand}
    return shorthand if isinstance(shorthand, list) else {}
