"""Changes values in a YAML file's text, and leaves its comments and layout as they are.

Each edit replaces the text between the source marks of PyYAML's nodes. A round trip through ruamel.yaml
would drop the comments inside a flow mapping and after a replaced section, and would append new keys below
the comment that introduces the next section.
"""

import re
from typing import Any

import yaml

from ..errors import InputError, KeyPath
from .yaml_reader import read_yaml

_MAX_INLINE_LENGTH = 90


def edit_yaml(text: str, data: dict[str, Any]) -> str | None:
    """Return `text` edited to parse as `data`, or None if that fails, as when an edited value has aliases."""
    text = text if text.endswith("\n") else f"{text}\n"
    try:
        for path, value in _list_changes(read_yaml(text, "")[0], data, ()):
            text = _set_value(text, path, value)
        return text if read_yaml(text, "")[0] == data else None
    except (InputError, yaml.YAMLError):
        return None


def dump_yaml(data: Any, flow: bool | None = None) -> str:
    # Inside a list, a scalar gets no document end marker, and is quoted as flow style requires.
    text = yaml.safe_dump(
        [data] if flow else data, default_flow_style=flow, sort_keys=False, allow_unicode=True, width=10**6
    )
    return text.strip()[1:-1] if flow else text


def _list_changes(old: Any, new: Any, path: KeyPath) -> list[tuple[KeyPath, Any]]:
    """Return the assignments that turn `old` into `new`. A mapping that loses a key is replaced whole."""
    if (
        isinstance(old, list)
        and isinstance(new, list)
        and len(old) == len(new)
        and all(isinstance(item, dict) for item in old)
    ):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if not isinstance(old, dict) or not isinstance(new, dict) or not old or old.keys() - new.keys():
        return [] if old == new else [(path, new)]
    changes: list[tuple[KeyPath, Any]] = []
    for key, value in new.items():
        changes += _list_changes(old[key], value, (*path, key)) if key in old else [((*path, key), value)]
    return changes


def _set_value(text: str, path: KeyPath, value: Any) -> str:
    """Replace or append the entry at `path`. Returns `text` unchanged if its parent is not a mapping."""
    if not path:
        return text
    section: Any = yaml.compose(text, Loader=yaml.BaseLoader)
    for name in path[:-1]:
        if isinstance(section, yaml.SequenceNode):
            section = section.value[int(name)]
        elif section:
            section = next((node for key, node in section.value if key.value == name), None)
    if not isinstance(section, yaml.MappingNode):
        return text
    indent = " " * section.value[0][0].start_mark.column
    value_text = _format_value(value, indent, section.flow_style)
    for key, node in section.value:
        if key.value == path[-1]:
            value_start = text.index(":", key.end_mark.index) + 1
            return text[:value_start] + value_text + text[max(_find_end_index(node), value_start) :]
    entry = f"{dump_yaml(path[-1], flow=True)}:{value_text}"
    end = _find_end_index(section.value[-1][1])
    if section.flow_style:
        return f"{text[:end]}, {entry}{text[end:]}"
    end = text.index("\n", end - 1)
    separator = f"\n{indent}" if indent else "\n\n"  # A blank line precedes a top-level section.
    return text[:end] + separator + entry + text[end:]


def _format_value(value: Any, indent: str, is_in_flow: bool | None) -> str:
    """Return the text after the colon. A nested or long mapping takes one line per entry."""
    inline_text = dump_yaml(value, flow=True)
    is_nested = isinstance(value, dict) and any(isinstance(item, dict) for item in value.values())
    if is_in_flow or (len(inline_text) < _MAX_INLINE_LENGTH and not is_nested) or isinstance(value, list):
        return f" {inline_text}"
    indent += "  "
    if not isinstance(value, dict):
        # YAML joins the lines of a plain scalar, so a long sum can take one line per term.
        return " " + re.sub(r" \+ (?![^()]*\))", f"\n{indent}+ ", inline_text)
    return "".join(
        f"\n{indent}{dump_yaml(key, flow=True)}:{_format_value(item, indent, False)}"
        for key, item in value.items()
    )


def _find_end_index(node: yaml.Node) -> int:
    """A block collection's `end_mark` lies after the comments that follow it, so use its last value's."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        last = node.value[-1]
        return _find_end_index(last[1] if isinstance(last, tuple) else last)
    return int(node.end_mark.index)
