"""Runs the README's commands with short budgets, and checks the manual's links."""

import json
import re
import shlex
import shutil

import pytest

from support.manual_commands import extract_commands, run_commands
from support.paths import REPOSITORY_ROOT

SHORT_RUN_OPTIONS = {"run": ["--set", "training.effort=0.1"], "deploy": ["--duration", "1min"]}
PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]


def test_readme_commands_produce_accepted_policies_and_control_the_twin(tmp_path):
    demo = shlex.split(re.search(r"/bumpless (run .*)", (REPOSITORY_ROOT / "Makefile").read_text())[1])
    # A copy under the shipped file's name, so that the twin can be given a free port.
    shutil.copy(REPOSITORY_ROOT / "configs/quadruple_tank.modbus.yaml", tmp_path / "quadruple_tank.modbus")
    shutil.copy(REPOSITORY_ROOT / "configs/robot_arm.urdf", tmp_path / "arm.urdf")
    lines = [
        [*words, *SHORT_RUN_OPTIONS.get(words[0], []), "--json"]
        for words in (demo, *extract_commands("README.md"))
    ]
    report, deployed, listed, _, drafted, checked, custom_report = map(
        json.loads, run_commands(lines, tmp_path)
    )
    assert report["accepted"]
    assert custom_report["accepted"]
    assert deployed["states"]["active"] > 5
    assert "reactor" in listed["examples"]
    assert "my_arm/scenario.yaml" in drafted["files"]
    assert checked["warnings"] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
