"""JSON Schema fragments for the field types. The key reference in `docs/` shows each fragment's `title`."""

from typing import Any

from pydantic import WithJsonSchema

_NUMERAL = r"^\s*[-+]?\.?[0-9]"


def _make_schema(title: str, **schema: Any) -> WithJsonSchema:
    return WithJsonSchema({"title": title, **schema})


def make_union(*schemas: WithJsonSchema) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [schema.json_schema for schema in schemas]})


def make_list(schema: WithJsonSchema) -> WithJsonSchema:
    return WithJsonSchema({"type": "array", "items": schema.json_schema})


def make_pair(schema: WithJsonSchema) -> WithJsonSchema:
    return _make_schema("pair", type="array", items=schema.json_schema, minItems=2, maxItems=2)


def make_enum(*choices: str) -> WithJsonSchema:
    """Match `choices` in any letter case. JSON Schema patterns have no case-insensitive flag."""
    pattern = "|".join(
        "".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in choice) for choice in choices
    )
    spellings = [{"enum": list(choices)}, {"type": "string", "pattern": f"^({pattern})$"}]
    return _make_schema(", ".join(f"`{choice}`" for choice in choices), anyOf=spellings)


def allow_shorthand(section: dict[str, Any], *keys: str) -> dict[str, Any]:
    """Also accept the value of one of `keys` in place of the whole `section`."""
    return {"anyOf": [section, *(section["properties"][key] for key in keys)]}


def allow_inline_entries(section: dict[str, Any], key: str) -> dict[str, Any]:
    """Also accept the entries of the mapping `key` directly in `section`."""
    return section | {"additionalProperties": section["properties"][key]["additionalProperties"]}


def allow_single_value(section: dict[str, Any], key: str) -> None:
    """Modify `section` so that the mapping `key` also accepts one value for all names."""
    by_name = section["properties"][key]
    section["properties"][key] = {
        "description": by_name.pop("description"),
        "anyOf": [by_name["additionalProperties"], by_name],
    }


TEXT = _make_schema("text", type=["string", "number"])
EXPRESSION = _make_schema("expression", type=["string", "number"])
NUMBER, TIME, PERCENTAGE, FREQUENCY = (
    _make_schema(title, type=["number", "string"], pattern=_NUMERAL)
    for title in ("number", "time", "percentage", "frequency")
)
PAIR = make_pair(NUMBER)
LEVEL = _make_schema(
    "number", anyOf=[NUMBER.json_schema, make_enum("off", "on").json_schema, {"type": "boolean"}]
)
