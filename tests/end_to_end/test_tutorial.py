"""Runs the tutorial's commands with short budgets."""

import json

import pytest

from support.manual_commands import extract_commands, run_commands

# The twin runs in real time. At this speed a period lasts a second, which a loaded machine can meet.
SHORT_RUN_VALUES = {"3min": "20s", "20min": "2min", "20": "4"}


def apply_short_run_options(words):
    effort = ["--set", "training.effort=0.1"] * (words[0] == "run")
    return [*(SHORT_RUN_VALUES.get(word, word) for word in words), *effort, "--json"]


def test_tutorial_logs_produce_an_accepted_policy_that_controls_the_twin(shared_data, tmp_path):
    (tmp_path / "logs").symlink_to(shared_data / "tclab_two_heaters")
    outputs = run_commands(map(apply_short_run_options, extract_commands("docs/tutorial.md")), tmp_path)
    _, fitted, checked, report, shadow, engaged = map(json.loads, outputs)
    assert max(fitted["fit"]["rmse"].values()) < 0.5
    assert checked["warnings"] == []
    assert report["accepted"]
    assert not shadow["engaged"]
    assert (engaged["tripped"], engaged["states"]["active"]) == (False, pytest.approx(27, abs=7))
