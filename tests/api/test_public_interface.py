"""The public functions are documented, their results are typed, and importing them is cheap."""

import inspect
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

import pytest
from typing_extensions import TypedDict, is_typeddict

from bumpless import api
from bumpless.api import report_types, result_types

# A JSON Schema is arbitrary JSON, and `allow_code` is a context manager.
FUNCTIONS_WITH_RESULTS = sorted(set(api.__all__) - {"schema", "allow_code"})
# Mappings whose structure the scenario defines.
FREE_FORM_KEYS = {"settings", "gains", "site_limits"}


def list_documented_parameters(function):
    section = re.search(r"^Args:\n((?: .*\n?)+)", inspect.getdoc(function) or "", re.MULTILINE)
    return re.findall(r"^    (\w+): \S", section[1], re.MULTILINE) if section else []


def resolve_result_type(function):
    """The modules import their result types only for type checking."""
    annotation = inspect.signature(function).return_annotation
    namespace = {"Any": Any, "Path": Path, **vars(report_types), **vars(result_types)}
    return eval(annotation, namespace) if isinstance(annotation, str) else annotation


def find_untyped_values(annotation, path) -> Iterator[str]:
    if is_typeddict(annotation):
        for key, value_type in get_type_hints(annotation).items():
            if key not in FREE_FORM_KEYS:
                yield from find_untyped_values(value_type, f"{path}.{key}")
    elif get_origin(annotation):
        for argument in get_args(annotation):
            yield from find_untyped_values(argument, path)
    elif annotation in (Any, object, dict, list, tuple, inspect.Signature.empty):
        yield path


@pytest.mark.parametrize("name", api.__all__)
def test_every_parameter_is_documented_in_order(name):
    function = getattr(api, name)
    assert inspect.getdoc(function)
    assert list_documented_parameters(function) == list(inspect.signature(function).parameters)


@pytest.mark.parametrize("name", FUNCTIONS_WITH_RESULTS)
def test_result_is_typed_at_every_depth(name):
    assert list(find_untyped_values(resolve_result_type(getattr(api, name)), name)) == []


def test_nested_untyped_value_is_detected():
    class Result(TypedDict):
        ok: bool
        rows: list[dict[str, Any]] | None

    assert list(find_untyped_values(Result, "result")) == ["result.rows"]


def test_importing_the_api_and_cli_loads_no_heavy_library():
    heavy = {"torch", "jax", "mujoco", "scipy", "numpy", "onnxruntime"}
    code = f"import sys, bumpless.cli.main, bumpless.api; print(*{heavy} & set(sys.modules))"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert process.stdout == "\n"
