"""JSON Schemas of the files that users write, from the models that read them."""

import ast
import inspect
from itertools import pairwise
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema
from typing_extensions import override

from .equipment import EquipmentFile
from .errors import InputError, format_unknown_name
from .parsing.base_model import SectionModel
from .scenario.root_model import Scenario

FILE_MODELS: dict[str, type[SectionModel]] = {"scenario": Scenario, "equipment": EquipmentFile}


def build_json_schema(file_kind: str) -> dict[str, Any]:
    """The schema covers keys and value types. Constraints between keys are checked only on loading."""
    if file_kind not in FILE_MODELS:
        raise InputError(format_unknown_name("kind of file", file_kind, FILE_MODELS))
    schema = FILE_MODELS[file_kind].model_json_schema(schema_generator=_InputSchemaGenerator)
    return {"$schema": _InputSchemaGenerator.schema_dialect, **schema}


class _InputSchemaGenerator(GenerateJsonSchema):
    """Describes values as users write them, such as `2 min`, with keys in declaration order."""

    @override
    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value

    @override
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    @override
    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    @override
    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        """Unlike the base method, this keeps the `title` of the values' schema."""
        return {
            "type": "object",
            "additionalProperties": self.generate_inner(schema["values_schema"]) or True,
        }

    @override
    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        default = schema.get("default")
        has_simple_default = isinstance(default, bool) or (default and isinstance(default, str | int | float))
        return self.generate_inner(schema["schema"]) | ({"default": default} if has_simple_default else {})

    @override
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        section, model = super().model_schema(schema), schema["cls"]
        section.pop("description", None)
        for key, description in _read_field_docstrings(model).items():
            section["properties"][key] = section["properties"][key] | {"description": description}
        extended: JsonSchemaValue = model.extend_json_schema(section)
        return extended


def _read_field_docstrings(model: type[SectionModel]) -> dict[str, str]:
    """Pydantic's `use_attribute_docstrings` would parse the source at the start of every command."""
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(text.value).split())
        for owner in reversed(model.__mro__)
        if issubclass(owner, SectionModel)
        for field, text in pairwise(ast.iter_child_nodes(ast.parse(inspect.getsource(owner)).body[0]))
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }
