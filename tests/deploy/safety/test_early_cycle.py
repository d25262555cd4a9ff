"""A cycle that starts early does not count as a whole period on the link."""

import pytest

from bumpless.deploy.safety.early_cycle import prepare_early_memory
from bumpless.deploy.safety.supervisor import Supervisor
from support import deploy_fixtures as fixtures
from support.decision_harness import DecisionHarness


def step_early(harness, **link):
    harness.memory = prepare_early_memory(harness.memory)
    return harness.step(**link)


@pytest.mark.parametrize(("before", "after"), [(7, 7), (7, 8), (0, 0), (65535, 0)])
def test_the_counter_need_not_advance(before, after):
    harness = DecisionHarness()
    assert harness.step(counter=before) + step_early(harness, counter=after) == "AA"


def test_a_counter_that_had_stopped_still_trips():
    harness = DecisionHarness()
    assert harness.run_cycles(2, counter=7) + step_early(harness, counter=7) == "Aht"


def test_a_feedback_has_the_same_time_to_follow():
    harness = DecisionHarness(wiring={"feedback_tolerance": (None, 2.0), "feedback_within": (0, 0.6)})
    stuck = [5, 0]
    assert harness.run_cycles(2, feedback=stuck) + step_early(harness, feedback=stuck) == "AAA"
    assert harness.step(feedback=stuck) == "t"


def test_a_memory_with_no_link_is_unchanged():
    memory = Supervisor(fixtures.create_manifest(), fixtures.IntegratorPolicy()).create_memory(1)
    assert prepare_early_memory(memory) is memory
