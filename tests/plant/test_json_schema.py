"""The JSON Schemas, checked by an independent validator, and the pages generated from them."""

import re
import runpy

import pytest
from jsonschema import Draft202012Validator

from bumpless import api
from bumpless.plant.errors import InputError
from bumpless.plant.parsing.base_model import Document
from bumpless.plant.parsing.yaml_reader import read_yaml
from support.paths import REPOSITORY_ROOT

VALIDATORS = {file: Draft202012Validator(api.schema(file)) for file in ("scenario", "equipment")}


def list_schema_errors(file, data):
    return [f"{error.json_path}: {error.message}" for error in VALIDATORS[file].iter_errors(data)]


@pytest.mark.parametrize(
    "path", sorted((REPOSITORY_ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name
)
def test_every_shipped_file_passes(path):
    assert (
        list_schema_errors("equipment" if len(path.suffixes) > 1 else "scenario", Document.read(path).data)
        == []
    )


@pytest.mark.parametrize(
    ("page", "file"), [("scenario", "scenario"), ("models", "scenario"), ("equipment", "equipment")]
)
def test_manual_fragments_are_valid_except_for_required_top_level_keys(page, file):
    fragments = re.findall(
        r"```yaml\n(.*?)```", (REPOSITORY_ROOT / f"docs/{page}.md").read_text("utf-8"), re.DOTALL
    )
    assert fragments
    for fragment in fragments:
        # One of them shows two forms of the same key.
        data = read_yaml(fragment.replace("\nbaseline:", "\n#"), page)[0]
        assert [
            message
            for message in list_schema_errors(file, data)
            if not message.startswith("$: ") or "required" not in message
        ] == []


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("goals.level1.tolerence", 1),
        ("period", "soon"),
        ("sensors.level1.range", [1, 2, 3]),
        ("actuators.pump1.safe", "keep"),
        ("training.algorithm", "pop"),
        ("accept.level1.overshot", "5%"),
        ("parameters.extra", {"vaule": 1}),
    ],
)
def test_schema_and_loader_both_reject_an_invalid_value(key, value):
    document = Document.read(REPOSITORY_ROOT / "configs/quadruple_tank.yaml").apply_changes({key: value})
    assert list_schema_errors("scenario", document.data)
    with pytest.raises(InputError):
        api.check("quadruple_tank", changes={key: value})


def test_new_files_reference_a_schema_in_their_directory(tmp_path):
    api.new(tmp_path, "heater")
    for file in VALIDATORS:
        schema_name = (tmp_path / f"{file}.yaml").read_text("utf-8").splitlines()[0].partition("$schema=")[2]
        schema = Document.read(tmp_path / schema_name).data
        Draft202012Validator.check_schema(schema)
        assert schema == api.schema(file)


def test_the_pages_of_keys_are_up_to_date():
    for path, text in runpy.run_path(str(REPOSITORY_ROOT / "docs/make_reference.py"))[
        "render_pages"
    ]().items():
        assert path.read_text("utf-8") == text, "run docs/make_reference.py"
