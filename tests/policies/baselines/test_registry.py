import pytest

from bumpless.plant.errors import InputError
from bumpless.plant.scenario.baseline_registry import BASELINES, BaselineEntry
from bumpless.plant.scenario.training_options import PidLoop
from bumpless.policies.baselines.pid import PidDesign
from bumpless.policies.baselines.tuning import tune_baselines
from bumpless.policies.provenance import _is_declared_law
from bumpless.sims.stage_resolver import resolve_stages
from support.plant_fixtures import LAG, load_scenario_text


class PiDesign:
    """A PI controller, starting from the integral time that cancels the pole of the LAG plant."""

    def __init__(self, request):
        self._plant = request.plant

    def get_initial_guesses(self):
        return [{"log gain": 0.0, "log integral": 0.0}]

    def build_law(self, tuning):
        loop = PidLoop(gain=2 ** tuning["log gain"], integral_time=5 * 2 ** tuning["log integral"])
        law = PidDesign(self._plant, {"u": loop}).build_law({})
        return law.model_copy(update={"gains": law.gains | {"design": "pi"}})


def build_pi_designs(request):
    return [PiDesign(request)]


@pytest.mark.parametrize("declared_type", ["auto", "pi"])
def test_a_registered_baseline_is_tuned(tmp_path, monkeypatch, declared_type):
    for name in ("pid", "lqr") if declared_type == "auto" else ():
        monkeypatch.setitem(BASELINES, name, BASELINES[name]._replace(is_auto=False))
    monkeypatch.setitem(BASELINES, "pi", BaselineEntry(f"{__name__}:build_pi_designs", "pid"))
    scenario = load_scenario_text(tmp_path, LAG, {"training.effort": 0.02, "baseline": declared_type})
    law = tune_baselines(scenario, resolve_stages(scenario)[-1], seed=0).reference_law
    assert law.gains["design"] == "pi"
    assert law.gains["u"]["gain"] > 1
    assert _is_declared_law(law, scenario.baseline)


def test_an_unregistered_baseline_is_an_error_and_has_no_default(tmp_path):
    with pytest.raises(InputError, match=r"controller.*pi"):
        load_scenario_text(tmp_path, LAG, {"baseline.type": "pi"})
