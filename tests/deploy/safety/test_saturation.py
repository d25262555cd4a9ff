"""A saturated reading violates a limit on an end of its range, unless a healthy plant rests there."""

import numpy as np
import pytest

from bumpless.deploy.safety.saturation import get_guarded_limit
from bumpless.deploy.safety.status_codes import Cause, OperatorRequest, split_code
from bumpless.deploy.safety.supervisor import Sample, Supervisor
from support import deploy_fixtures as fixtures


def make_manifest(operate, trip, envelope=None):
    changes = {"limits.level.operate": operate, "limits.level.trip": trip}
    return fixtures.create_manifest(changes, envelope={"level": envelope} if envelope else {})


def list_causes(manifest, level):
    supervisor = Supervisor(manifest, fixtures.IntegratorPolicy())
    inputs = (np.array([row], np.float32) for row in ([level, 40, 20], [12, 50], [5, 40], [1]))
    decision, _ = supervisor.decide_cycle(
        supervisor.create_memory(1), Sample(*inputs, np.array([OperatorRequest.NONE]))
    )
    return {split_code(code)[0] for code in decision.list_fault_codes()}


@pytest.mark.parametrize(
    ("operate", "trip", "envelope", "level", "cause", "is_expected"),
    [
        ([4, 16], [1, 20], None, 20, Cause.OUTSIDE_TRIP, True),
        ([4, 16], [1, 20], None, 19.99, Cause.OUTSIDE_TRIP, False),
        ([4, 16], [0, 19], None, 0, Cause.OUTSIDE_TRIP, True),
        ([4, 16], [0, 19], None, 0.01, Cause.OUTSIDE_TRIP, False),
        (None, [1, 20], [8, 15], 20, Cause.OUTSIDE_TRIP, True),
        ([4, 20], None, [8, 15], 20, Cause.OUTSIDE_OPERATE, True),
        ([0, 16], [0, 19], [-1, 15], 0, Cause.OUTSIDE_TRIP, False),
        ([0, 16], [0, 19], [-1, 15], 0, Cause.OUTSIDE_OPERATE, False),
        (None, [1, 20], [8, 21], 20, Cause.OUTSIDE_TRIP, False),
        ([4, 16], [0, 19], [-1, 15], 0, Cause.OUTSIDE_TRIP, True),
        ([4, 16], [1, 20], None, 19.9999, Cause.OUTSIDE_TRIP, True),
        ([4, 16], [1, 20], None, 19.9997, Cause.OUTSIDE_TRIP, False),
    ],
)
def test_a_saturated_reading_violates_a_limit_on_the_range(
    operate, trip, envelope, level, cause, is_expected
):
    assert (cause in list_causes(make_manifest(operate, trip, envelope), level)) == is_expected


def test_a_limit_inside_the_range_is_unchanged():
    manifest = make_manifest([4, 16], [1, 19], [8, 15])
    assert get_guarded_limit(manifest, "level") == manifest.limits["level"]


def test_a_wrapped_angle_and_a_derived_signal_do_not_saturate():
    changes = {
        "sensors.ambient": {"unit": "deg", "range": [0, 360], "wraps": True},
        "derived.twice": "2 * level",
    }
    limits = {"limits.ambient": {"operate": [10, 90], "trip": [0, 100]}, "limits.twice": {"trip": [2, 38]}}
    manifest = fixtures.create_manifest(changes | limits)
    for name in ("ambient", "twice"):
        assert get_guarded_limit(manifest, name) == manifest.limits[name]
