"""Reads YAML with size limits, and records the line number of every key.

PyYAML parses; the values are built here, because YAML 1.1 reads `no` as false, `1e-3` as text and
`0020` as 16, and lets a repeated key win silently.
"""

import re
from typing import Any

import yaml

from ..errors import InputError, KeyPath, format_lookalike_hint

MAX_BYTES = 1_000_000
MAX_VALUES = 200_000
MAX_DEPTH = 32

_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_HEXADECIMAL = re.compile(r"0x[0-9a-fA-F]{1,16}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)
_KEYWORD_VALUES = {"": None, "~": None, "null": None, "true": True, "false": False}
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def read_yaml(text: bytes | str, origin: str) -> tuple[Any, dict[KeyPath, int]]:
    """Return the document's data and the line number of each key path. `origin` prefixes errors."""
    if len(text) > MAX_BYTES:
        raise InputError(f"{origin}: larger than the limit of {MAX_BYTES:,} bytes")
    try:
        _check_size_limits(text, origin)
        root = yaml.compose(text, Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        cause = " ".join(part for part in (error.context, error.problem) if part)
        line = mark.line if mark else 0
        source = text if isinstance(text, str) else text.decode(errors="ignore")
        nearby_lines = "".join(source.splitlines()[max(line - 1, 0) : line + 1])
        hint = '; a lone % needs quotes, as in `unit: "%"`' if re.search(r":\s+%", nearby_lines) else ""
        hint = hint or format_lookalike_hint(nearby_lines)
        raise InputError(f"{origin}:{line + 1}: not valid YAML: {cause}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{origin}: not UTF-8 text ({error.reason} at byte {error.position})") from None
    builder = _ValueBuilder(origin)
    return (None if root is None else builder.build_value(root, ())), builder.lines


def _check_size_limits(text: bytes | str, origin: str) -> None:
    """Check the event stream, because `yaml.compose` recurses and keeps every node in memory."""
    depth = node_count = 0
    for event in yaml.parse(text, Loader=_Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        node_count += isinstance(event, yaml.NodeEvent)
        if depth > MAX_DEPTH:
            raise InputError(f"{origin}: nested deeper than the limit of {MAX_DEPTH} levels")
        if node_count > 2 * MAX_VALUES:  # Keys are nodes too.
            raise InputError(f"{origin}: holds more than the limit of {MAX_VALUES:,} values")


def _parse_scalar(node: yaml.ScalarNode) -> Any:
    text = node.value
    if node.style:
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if _HEXADECIMAL.fullmatch(text):
        return int(text, 16)
    if _FLOAT.fullmatch(text):
        return float(text)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return _KEYWORD_VALUES.get(text.lower(), text)


class _ValueBuilder:
    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.lines: dict[KeyPath, int] = {}
        self.value_count = self.character_count = 0

    def build_value(self, node: yaml.Node, path: KeyPath) -> Any:
        self.value_count += 1
        if self.value_count > MAX_VALUES or len(path) > MAX_DEPTH:
            raise InputError(
                f"{self.origin}: expands past the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels"
            )
        self.lines.setdefault(path, node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode):
            self.character_count += len(node.value)
            if self.character_count > MAX_BYTES:
                raise InputError(f"{self.origin}: its aliases expand past the limit of {MAX_BYTES:,} bytes")
            return _parse_scalar(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.build_value(item, (*path, index)) for index, item in enumerate(node.value)]
        return self._build_mapping(node, path)

    def _build_mapping(self, node: yaml.Node, path: KeyPath) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        explicit: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{self.origin}:{line}: a key must be a name")
            key_path = (*path, key.value)
            if key.value in explicit:
                dotted_key = ".".join(map(str, key_path))
                raise InputError(
                    f"{self.origin}:{line}: {dotted_key}: repeats the key on line {self.lines[key_path]}"
                )
            self.lines[key_path] = line
            entry = self.build_value(value, key_path)
            if key.value == "<<" and isinstance(entry, dict):
                merged |= entry
            else:
                explicit[key.value] = entry
        return merged | explicit
