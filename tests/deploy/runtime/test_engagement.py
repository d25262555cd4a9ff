"""Which equipment files a stored verdict covers."""

import pytest
import yaml

from bumpless.deploy.policy_file import PolicyFile, attach_manifest
from bumpless.deploy.runtime.engagement import list_engagement_refusals
from bumpless.deploy.safety.verdict import Verdict
from bumpless.plant.equipment import load_equipment
from support.paths import REPOSITORY_ROOT

# Pumps of 0 to 10 V; level1 has `trip` up to 19.5 and `operate` up to 17.
RELEASED = REPOSITORY_ROOT / "tests/released/quadruple_tank/policy.onnx"
EXTREMES = {"extremes": {"level1": (9, 15)}}
SLOW_PUMP = {"actuators": {"pump1": {"range": (0, 10), "max_rate": 0.01}}}


def list_refusals(directory, verdict_fields, **equipment):
    policy = PolicyFile.load(RELEASED)
    if verdict_fields:
        verdict = Verdict(**dict(policy.manifest.verdict) | verdict_fields)
        policy = PolicyFile.from_bytes(
            attach_manifest(policy.data, policy.manifest.model_copy(update={"verdict": verdict}))
        )
    (directory / "site.yaml").write_text(yaml.safe_dump({"driver": "simulated", **equipment}))
    return list_engagement_refusals(policy, load_equipment(directory / "site.yaml"))


@pytest.mark.parametrize(
    ("verdict_fields", "limits", "expected"),
    [
        ({}, {}, None),
        ({}, {"pump1": {"range": [0, 10]}}, None),
        ({}, {"level1": {"trip": [1, 16]}}, None),
        ({}, {"pump1": {"range": [0, 4]}}, "pump1.range is [0, 4], judged at [0, 10]"),
        ({}, {"pump1": {"max_rate": 0.01}}, "pump1.max_rate is 0.01, judged at"),
        (SLOW_PUMP, {"pump1": {"max_rate": 0.01}}, None),
        (SLOW_PUMP, {"pump1": {"max_rate": 0.02}}, "judged at 0.01"),
        (SLOW_PUMP, {}, "judged at 0.01"),
        (EXTREMES, {"level1": {"operate": [8, 16]}}, None),
        (EXTREMES, {"level1": {"operate": [8, 14]}}, "[8, 14], and the judged episodes span [9, 15]"),
        (EXTREMES, {"level1": {"trip": [10, 19]}}, "level1.trip is [10, 19]"),
        ({"limits": {"level1": {"operate": (8, 14), "trip": (7, 15)}}}, {}, "judged at [8, 14]"),
    ],
)
def test_limits_that_change_the_loop_need_their_own_verdict(tmp_path, verdict_fields, limits, expected):
    refusals = list_refusals(tmp_path, verdict_fields, limits=limits)
    assert len(refusals) == bool(expected)
    assert all(expected in text and "evaluate RUN --equipment" in text for text in refusals)


def test_allow_uncontained_policy_overrides_only_containment(tmp_path):
    assert "allow_uncontained_policy: true" in list_refusals(tmp_path, {"contained": False})[0]
    assert list_refusals(tmp_path, {"contained": True}) == []
    assert list_refusals(tmp_path, {"contained": False}, allow_uncontained_policy=True) == []
    assert "not accepted" in list_refusals(tmp_path, {"accepted": False}, allow_uncontained_policy=True)[0]
