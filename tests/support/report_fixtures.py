"""Small scenarios and helpers for the tests of evaluation and the report."""

import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import yaml

from bumpless.deploy.control.control_laws import ExpressionLawSpec
from bumpless.deploy.control.signal_spec import SignalSpec
from bumpless.deploy.safety.manifest import Manifest
from bumpless.plant.scenario.loader import load_scenario
from bumpless.sims.stage_resolver import build_design_stage, resolve_stages

# Under a proportional law, the error falls by `gain` times itself per period.
INTEGRATOR = """
period: 1 s
episode: 200 s
plant: {states: {position: {start: 1}}, rates: {position: push}}
actuators: {push: {range: [-1000, 1000], safe: 0}}
sensors: {x: {reads: position, range: [-1000000, 1000000]}}
goals: {x: {setpoint: 0, tolerance: 1}}
"""

# Slow declared gains, an equilibrium start, and names and units that contain markup.
OVEN = r"""
name: <script>alert(1)</script> & oven
period: 1 s
episode: 40 s
parameters:
  tau: {value: 5, vary: 20%, unit: s}
  strength: {value: 1, vary: 10%, unit: $\nonsense$}
plant:
  start: steady
  states: {heat: {start: 50}}
  rates: {heat: (strength * power - heat) / tau}
actuators: {power: {unit: <i>kW</i>, range: [0, 100], start: 50, safe: 0, delay: [0 s, 1 s]}}
sensors: {temperature: {reads: heat, unit: $^\circ$C, range: [0, 100], noise: 0.02}}
goals: {temperature: {setpoint: [45, 55], changes_every: 30 s, tolerance: 0.2}}
limits: {temperature: {operate: [35, 65], trip: [34, 66]}}
baseline: {type: pid, loops: {power: {goal: temperature, gain: 0.3, integral_time: 5 s}}}
training: {effort: 0.02}
accept: {temperature: {overshoot: 90%}}
"""

# A mechanism with a wrapped angle on a profile and a band; no limits, parameters, polish or second stage.
# With no authority the policy is its baseline, and so cannot be accepted.
TURNTABLE = """
period: 50 ms
episode: 2 s
plant: {model: turntable.xml, start: {axle.position: [-1, 1]}}
actuators: {torque: {drives: axle.effort, unit: N*m, range: [-5, 5], safe: 0}}
sensors:
  angle: {reads: axle.position, unit: deg, range: [-180, 180], wraps: true}
  speed: {reads: axle.velocity, unit: rad/s, range: [-50, 50]}
goals:
  angle: {setpoint: {between: [-90, 90], max_speed: 200, max_acceleration: 600},
          changes_every: 1.5 s, tolerance: 2}
  speed: {band: [-2, 2], tolerance: 0.5}
baseline: {type: expression, torque: 0.02 * angle.error - 0.15 * speed}
stages: [{name: only, simulator: mujoco, step: 25 ms}]
training: {effort: 0.02, polish: false, authority: 0%}
accept: {speed: {overshoot: 10%}}
"""
TURNTABLE_MODEL = """
<mujoco><worldbody><body name="table">
  <joint name="axle" axis="0 0 1"/><inertial pos="0 0 0" mass="1" diaginertia="0.01 0.01 0.015"/>
</body></worldbody></mujoco>
"""


def write_scenario(directory, text, **changes):
    (directory / "turntable.xml").write_text(TURNTABLE_MODEL)
    (directory / "plant.yaml").write_text(yaml.safe_dump(yaml.safe_load(text) | changes, sort_keys=False))
    return directory / "plant.yaml"


def build_fixture(directory, text, law, **changes):
    """The scenario, its design stage, and a manifest whose baseline and fallback are `law`."""
    scenario = load_scenario(write_scenario(directory, text, **changes))
    spec = ExpressionLawSpec(commands=law)
    authority = dict.fromkeys(law, 0.0)
    manifest = Manifest(
        **dict(SignalSpec.from_scenario(scenario)),
        name="test",
        algorithm="ppo",
        authority=authority,
        baseline=spec,
        fallback=spec,
    )
    return scenario, build_design_stage(scenario, resolve_stages(scenario)), manifest


def compute_integrator_cost(gain, delay=0.0, step_count=200):
    """The mean of |x| for x[k+1] = x[k] - gain * x(k - delay) from x = 1, with linear interpolation."""
    whole_periods, fraction = int(delay), delay % 1
    x = [0.0] * (whole_periods + 1) + [1.0]
    for _ in range(step_count):
        x.append(x[-1] - gain * ((1 - fraction) * x[-1 - whole_periods] + fraction * x[-2 - whole_periods]))
    return np.abs(x[-step_count:]).mean()


class ReportPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self._text_parts = [], []
        self.feed(path.read_text("utf-8"))
        self.text = " ".join("".join(self._text_parts).split())
        self.sections = [attributes["id"] for _, attributes in self.tags if "id" in attributes]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self._text_parts.append(data)

    def list_plot_texts(self):
        sources = [attributes["src"] for tag, attributes in self.tags if tag == "img"]
        drawings = [ElementTree.fromstring(base64.b64decode(source.partition(",")[2])) for source in sources]
        return {element.text for drawing in drawings for element in drawing.iterfind(".//{*}text")}


# The keys that `list_cautions` reads, with values that give no caution.
MINIMAL_REPORT = {
    "accepted": True,
    "algorithm": "ppo",
    "episodes": 1000,
    "requirements": [],
    "fallback_recovers": True,
    "drill": None,
    "training_finished": True,
    "authority": {"u": 0.3},
    "trained_authority": {"u": 0.3},
    "baseline": {"type": "lqr"},
    "retuned": None,
    "controllers": {
        role: {"fallback_causes": {}, "trips": 0, "holds_goals": True} for role in ("policy", "baseline")
    },
    "robustness": {"gain": {"policy": {"stands": 2}}},
}
