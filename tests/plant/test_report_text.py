from bumpless.plant.report_text import format_headline, list_cautions
from support.report_fixtures import MINIMAL_REPORT


def update_controllers(report, **changes):
    controllers = {name: summary | changes.get(name, {}) for name, summary in report["controllers"].items()}
    return report | {"controllers": controllers}


def test_an_accepted_policy_that_often_falls_back_or_has_a_low_gain_margin_gets_a_caution():
    def list_fallback_cautions(episodes):
        causes = {"x is chattering": 2, "y is outside its operate limits": episodes}
        return list_cautions(update_controllers(MINIMAL_REPORT, policy={"fallback_causes": causes}))

    assert list_fallback_cautions(7) == []
    assert list_fallback_cautions(8) == [
        "The fallback took over in 10 episodes, mostly because y is outside its operate limits."
    ]
    small_margin = {"gain": {"policy": {"stands": 1.1, "fails_at": 1.25, "because": "hunts"}}}
    (caution,) = list_cautions(MINIMAL_REPORT | {"robustness": small_margin})
    assert "fails at x1.25 the gain (hunts)" in caution


def test_a_rejection_suggests_a_change_and_never_recommends_a_tripping_baseline():
    refused = MINIMAL_REPORT | {"accepted": False}
    assert format_headline(refused) == "NOT ACCEPTED: keep the LQR"
    assert "training.effort" in list_cautions(refused)[0]
    tripping = update_controllers(refused, policy={"trips": 3}, baseline={"trips": 1})
    assert format_headline(tripping) == "NOT ACCEPTED, and the LQR trips too"
    assert "a profile" in list_cautions(tripping)[-1]
