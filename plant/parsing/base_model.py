"""Validates YAML documents into frozen models. Every error names the file, line and key."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from ..errors import InputError, KeyPath, KeyValidationError, format_unknown_name
from .overrides import assign_key_path
from .yaml_reader import MAX_BYTES, read_yaml


class SectionModel(BaseModel):
    """Base of every declared section: frozen, finite, and strict about its keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def expand_shorthand(cls, data: Any) -> Any:
        """Rewrite a section's shorthand as its keys."""
        return data

    @classmethod
    def extend_json_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        """Add what `expand_shorthand` takes to the JSON Schema of the section's keys."""
        return schema

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        data = cls.expand_shorthand(data)
        if not isinstance(data, dict):
            return data
        for key, value in data.items():
            if key in cls.model_fields:
                continue
            if value is None and key[:1].isdigit():
                raise KeyValidationError((key,), "looks like a decimal comma; write numbers with a point")
            raise KeyValidationError((key,), format_unknown_name("key", key, cls.model_fields))
        # A section whose entries are all commented out parses as None, and takes its default.
        return {k: v for k, v in data.items() if v is not None or cls.model_fields[k].is_required()}


ModelT = TypeVar("ModelT", bound=BaseModel)


@dataclass(frozen=True)
class Document:
    """A YAML file's data, and the line number of each key path."""

    path: Path
    data: dict[str, Any]
    lines: dict[KeyPath, int] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                text = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        data, lines = read_yaml(text, str(path))
        if not isinstance(data, dict):
            raise InputError(f"{path}:1: expected lines of `key: value`")
        return cls(path, data, lines)

    def apply_changes(self, changes: Mapping[str, Any]) -> Self:
        """A copy with each `key.path` set to its value. Sections merge, and None removes a key."""
        data = deepcopy(self.data)
        for dotted_key, value in changes.items():
            try:
                assign_key_path(data, dotted_key.split("."), deepcopy(value))
            except (ValueError, IndexError):
                raise InputError(f"{self.path}: cannot set {dotted_key}: no such entry") from None
        return replace(self, data=data)

    def validate_as(self, model: type[ModelT]) -> ModelT:
        try:
            return model.model_validate(self.data)
        except ValidationError as error:
            raise self._convert_validation_error(error.errors()[0]) from None

    def make_error(self, path: KeyPath, message: str) -> InputError:
        prefixes = (path[:length] for length in range(len(path), -1, -1))
        line = next((self.lines[prefix] for prefix in prefixes if prefix in self.lines), 1)
        key = f" {'.'.join(map(str, path))}:" if path else ""
        return InputError(f"{self.path}:{line}:{key} {message}")

    def _convert_validation_error(self, detail: ErrorDetails) -> InputError:
        path = tuple(part for part in detail["loc"] if part != "[key]")
        cause = detail.get("ctx", {}).get("error")
        if cause is not None:
            return self.make_error((*path, *getattr(cause, "path", ())), str(cause))
        if detail["type"] == "missing":
            return self.make_error(path, "is required")
        expected = detail["msg"].replace("Input should be", "expected")
        if detail["type"] in ("model_type", "dict_type"):
            expected = "expected `key: value` entries"
        return self.make_error(path, f"{expected}, found {detail['input']!r:.60}")
