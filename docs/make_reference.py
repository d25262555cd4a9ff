"""Writes docs/scenario-keys.md and docs/equipment-keys.md from the files' JSON Schemas."""

import argparse
import json
from pathlib import Path
from typing import Any

from bumpless.plant.json_schema import FILE_MODELS, build_json_schema

Schema = dict[str, Any]

INTRODUCTION = """# Every key of the {file} file

`docs/make_reference.py` writes this page from the models that read the file.
[The manual]({file}.md) explains how the keys work together. Paths are relative to the file.

A time is seconds, or text such as `50 ms` or `2 min`. A percentage is written `30%`, and a frequency `20 Hz`
or `60 rad/s`. A pair is `[low, high]`; where one value would do, it is a uniform draw per episode.
A file may hold 1 MB, 200,000 values and 32 levels, with its aliases written out.
"""
SCALAR_TYPE_NAMES = {
    "string": "text",
    "integer": "whole number",
    "boolean": "true or false",
    "number": "number",
}


class ReferencePage:
    """Renders a table for each section at its first use, and links to a key that an earlier table has."""

    def __init__(self, schema: Schema) -> None:
        self._definitions: dict[str, Schema] = schema["$defs"]
        self._path_by_definition: dict[str, str] = {}
        self._pending_sections: list[tuple[str, str]] = []
        self._prefix_by_row: dict[str, str] = {}
        self.lines = self._render_tables(schema, "")

    def _render_tables(self, section: Schema, prefix: str) -> list[str]:
        lines, subsections, self._pending_sections = (
            self._render_table(section, prefix),
            self._pending_sections,
            [],
        )
        for name, path in subsections:
            section = self._definitions[name]
            lines += [
                f"## `{path}`",
                "",
                *self._render_tables(section.get("anyOf", [section])[0], f"{path}."),
            ]
        return lines

    def _render_table(self, section: Schema, prefix: str) -> list[str]:
        rows = []
        repeated_keys: dict[str, list[str]] = {}
        for key, value in section["properties"].items():
            default = (
                ", by default `{}`".format(json.dumps(value["default"]).strip('"'))
                if "default" in value
                else ""
            )
            qualifier = ", required" if key in section.get("required", ()) else default
            type_name = self._describe_type(value, prefix + key)
            row = f"| `{key}` | {type_name}{qualifier} | {value['description']} |"
            if (first_prefix := self._prefix_by_row.setdefault(row, prefix)) == prefix or not first_prefix:
                rows.append(row)
            else:
                repeated_keys.setdefault(first_prefix[:-1], []).append(f"`{key}`")
        cross_references = [
            f"As under {_format_link(first_prefix)}: {', '.join(keys)}.\n"
            for first_prefix, keys in repeated_keys.items()
        ]
        return cross_references + (["| Key | Value | Meaning |", "|---|---|---|", *rows, ""] if rows else [])

    def _describe_type(self, value: Schema, path: str) -> str:
        if "$ref" in value:
            name = value["$ref"].rpartition("/")[2]
            if name not in self._path_by_definition:
                self._path_by_definition[name] = path
                self._pending_sections.append((name, path))
            return _format_link(self._path_by_definition[name], "keys")
        if "title" in value:
            return str(value["title"])
        if "anyOf" in value:
            return " or ".join(self._describe_type(option, path) for option in value["anyOf"])
        if "enum" in value or "const" in value:
            return ", ".join(f"`{option}`" for option in value.get("enum") or [value["const"]])
        if value["type"] == "object":
            entry = value["additionalProperties"]
            return "entries" if entry is True else f"{self._describe_type(entry, f'{path}.NAME')} by name"
        if "prefixItems" in value:
            return f"{len(value['prefixItems'])} numbers"
        if value["type"] == "array":
            return f"list of {self._describe_type(value['items'], f'{path}.N')}"
        return SCALAR_TYPE_NAMES[value["type"]]


def _format_link(path: str, text: str = "") -> str:
    return f"[{text or f'`{path}`'}](#{path.replace('.', '').lower()})"


def render_pages() -> dict[Path, str]:
    return {
        Path(__file__).with_name(f"{file}-keys.md"): "\n".join(
            [INTRODUCTION.format(file=file), *ReferencePage(build_json_schema(file)).lines]
        )
        for file in FILE_MODELS
    }


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    for path, text in render_pages().items():
        path.write_text(text, "utf-8")
