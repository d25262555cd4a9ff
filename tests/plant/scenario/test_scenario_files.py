import re
import time

import pytest
import yaml

from bumpless.plant.errors import InputError
from bumpless.plant.parsing.yaml_reader import read_yaml
from bumpless.plant.scenario.loader import load_scenario
from bumpless.plant.scenario.root_model import Scenario
from bumpless.plant.units import get_conversion
from support.paths import REPOSITORY_ROOT
from support.plant_fixtures import LAG, load_scenario_text


def test_exponents_leading_zeros_and_boolean_words_do_not_follow_yaml_1_1(tmp_path):
    text = LAG.replace("  y: {reads: x,", "  no: {reads: on, range: [0, 1]}\n  y: {noise: 1e-3, reads: x,")
    scenario = load_scenario_text(tmp_path, text.replace("  tau: 5", "  tau: 5\n  on: 0020"))
    assert scenario.sensors["y"].noise == (0.001, 0.001)
    assert list(scenario.sensors) == ["no", "y"]
    assert scenario.parameters["on"].value == 20
    assert yaml.safe_load("a: 1e-3\nb: no") == {"a": "1e-3", "b": False}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (
            "tolerance",
            "tolerence",
            ":17: goals.y.tolerence: unknown key 'tolerence'; did you mean 'tolerance'?",
        ),
        ("goals:", "limits: {}\nlimits: {}\ngoals:", ":17: limits: repeats the key on line 16"),
        ("goals:", "limits:\n  y: {trip: [0, .nan]}\ngoals:", ":17: limits.y.trip: expected a finite number"),
        ("[0, 10]", "[10, 0]", ":13: actuators.u.range: expected [low, high] with low below high"),
        (
            "period: 1 s",
            "period: 20 ms\nstages: [{name: a, step: 3 ms}]",
            "step 3 ms does not divide period 20 ms",
        ),
        ("gain * u", "gian * u", ":11: plant.rates.x: unknown name 'gian'; did you mean 'gain'?"),
        ("gain * u", '__import__("os")', "unknown function '__import__'"),
        ("  rates:", "  define: {a: b, b: a}\n  rates:", "defined in a circle: "),
        (", safe: 0", "", ":13: actuators.u.safe: is required"),
        ("safe: 0", "safe: 11", "11 is outside the range [0, 10]"),
        ("value: 2,", "value: 0,", ":5: parameters.gain.vary: a percentage of zero"),
        ("vary: 20%", "vary: 20", "expected a percentage such as 12%"),
        ("tolerance: 0.1", "tolerance: 0,1", "decimal comma"),
        ("period: 1 s", "Period: 1 s", "did you mean 'period'?"),
        ("period: 1 s", "period: 1 kg", ":2: period: expected a time"),
        ("  y: {setpoint", "  yy: {setpoint", "unknown sensor 'yy'; did you mean 'y'?"),
        ("  tau: 5", "  tau: 5\n  u: 1", "is already the name of parameters.u"),
        ("name: lag", "format: 2", ":1: format: expected 1"),
        ("  tau: 5", "\ttau: 5", ":6: not valid YAML"),
        ("  tau: 5", "\ttau: 5", "there is a tab here"),
        ("name: lag", "name:\xa0lag", "there is a no-break space here"),
        ("u - x", "u \u2013 x", "there is a typographic dash here"),
        ("{reads: x,", "{reads: x, unit: %,", "a lone % needs quotes"),
        ("gain * u - x", "gain * 50% - x", ":11: plant.rates.x: % is the remainder"),
        ("(gain * u - x) / tau", ">\n      gain * u  # in\n      - x", "would hide the rest"),
        ("goals:", "training: {algorithm: pop}\ngoals:", "did you mean 'ppo'?"),
        ("goals:", "training: {authority: 30}\ngoals:", "needs its % sign"),
        ("goals:", "limits: {y: {operate: [0, 8]}}\ngoals:", "reaches outside its limits"),
        ("goals:", "baseline: {type: expression, v: 1}\ngoals:", "unknown actuator 'v'"),
        ("goals:", "stages: [{name: a, overrides: {period: 2}}]\ngoals:", "cannot differ between stages"),
    ],
)
def test_a_validation_error_names_the_file_line_and_key(tmp_path, old, new, expected):
    with pytest.raises(InputError) as caught:
        load_scenario_text(tmp_path, LAG.replace(old, new))
    assert str(caught.value).startswith(str(tmp_path / "scenario.yaml"))
    assert expected in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_mark_and_crlf_give_the_same_scenario(tmp_path, encoding):
    path = tmp_path / "windows.yaml"
    path.write_bytes(LAG.replace("1 s", "1000ms").replace("\n", "\r\n").encode(encoding))
    assert dict(load_scenario(path)) == dict(load_scenario_text(tmp_path, LAG))


def test_changes_apply_to_plain_keys_dotted_keys_and_list_items():
    changes = {"parameters.load.mass.vary": "10%", "stages.0.budget": 5, "plant.start.swing.position": 0.1}
    scenario = load_scenario("gantry_crane", changes | {"accept": None})
    assert scenario.parameters["load.mass"].vary == 0.1
    assert scenario.stages[0].budget == 5
    assert scenario.plant.start["swing.position"] == (0.1, 0.1)
    assert not scenario.accept.goals


def test_changing_one_key_of_a_shorthand_section_preserves_its_value(tmp_path):
    text = LAG.replace("{start: [4, 6]}", "[4, 6]\n    z: 3").replace("  rates:", "  rates:\n    z: v")
    text = text.replace("sensors:", "  v: {range: [0, 1], safe: 0}\nsensors:")
    text += "baseline: lqr\ntraining: {authority: 10%}\nderived: {twice: 2 * y}\naccept: {travel: 4}\n"
    changes = {"plant.states.x.min": 0, "plant.states.z.max": 9, "baseline.resume": "operator"}
    changes |= {"training.authority.u": "50%", "derived.twice.unit": "m", "accept.travel.u": 2}
    scenario = load_scenario_text(tmp_path, text, changes | {"parameters.tau.vary": "10%"})
    assert scenario.plant.start_values == {"x": (4, 6), "z": (3, 3)}
    assert (scenario.baseline.type, scenario.baseline.resume) == ("lqr", "operator")
    assert [scenario.training.get_authority(name) for name in "uv"] == [0.5, 0.1]
    assert scenario.derived["twice"].value.text == "2 * y"
    assert scenario.accept.travel == {"*": 4, "u": 2}
    assert scenario.parameters["tau"].compute_bounds(scenario.parameters["tau"].value) == (4.5, 5.5)


@pytest.mark.parametrize(("text", "seconds"), [("2 days", 172_800), ("1.5 HR", 5400), ("90min", 5400)])
def test_durations_accept_common_unit_spellings(tmp_path, text, seconds):
    assert load_scenario_text(tmp_path, LAG, {"period": 60, "episode": text}).episode == seconds


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stages": [{"name": f"s{i}"} for i in range(33)]}, "limit of 32 stages"),
        ({"episode": 100_001}, "between 2 and 100,000 periods"),
        ({"stages": [{"name": "a", "step": 1e-5}]}, "over 10,000 steps"),
        ({"parameters.tau": "1" * 500_000 + ","}, "expected a finite number"),
        ({"parameters.tau": "1" + " " * 500_000 + "1"}, "expected a finite number"),
    ],
)
def test_oversized_values_are_refused_quickly(tmp_path, changes, message):
    start_time = time.process_time()
    with pytest.raises(InputError, match=message):
        load_scenario_text(tmp_path, LAG, changes)
    assert time.process_time() - start_time < 3


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [1, 1]\n"
        + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}, *a{i - 1}]\n" for i in range(1, 25)),
        "a: " + "[" * 100_000,
        "a: &a [*a]",
        "#" * 2_000_000,
        "a: [" + "1," * 450_000 + "]",
        "a: [&a " + "x+" * 1900 + "x" + ", *a" * 100_000 + "]",
    ],
    ids=["alias bomb", "nesting", "self reference", "size", "values", "aliases of a long text"],
)
def test_oversized_documents_are_refused_quickly(text):
    start_time = time.process_time()
    with pytest.raises(InputError, match=r"limit|nesting depth"):
        read_yaml(text, "file")
    assert time.process_time() - start_time < 3


def test_units_convert_or_are_refused():
    assert get_conversion("m", "mm") == pytest.approx((1000, 0))
    assert get_conversion("rad/s", "rpm") == pytest.approx((9.549297, 0))
    assert get_conversion("degC", "degF") == pytest.approx((1.8, 32))
    assert get_conversion("Deg F", "°C") == pytest.approx((1 / 1.8, -32 / 1.8))
    assert get_conversion("m3/min", "l/s") == pytest.approx((1000 / 60, 0))
    assert get_conversion("Nm", "N*m") == (1, 0)
    for source, target in [("m", "kg"), ("rad/s", "Hz"), ("rad", "%"), ("m", "wombats")]:
        with pytest.raises(ValueError, match="cannot convert"):
            get_conversion(source, target)


MANUAL = (REPOSITORY_ROOT / "docs/scenario.md").read_text("utf-8")


@pytest.mark.parametrize(
    "block", re.findall(r"```yaml\n(.*?)```", MANUAL, re.S), ids=lambda b: b.split(":")[0]
)
def test_the_manuals_examples_have_valid_keys_and_values(block):
    sections = read_yaml(block, "manual")[0]
    assert Scenario.model_validate(read_yaml(LAG, "lag")[0] | sections).model_fields_set >= sections.keys()
