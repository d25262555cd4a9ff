"""Counts how often the wiring check passes correct wiring and identifies each injected fault.

Every check runs on an example's twin with another sample of the plant, controlled by its fallback.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import yaml

from bumpless.api import check_wiring
from bumpless.api.deployment import load_policy
from bumpless.plant.equipment import load_equipment
from bumpless.plant.scenario.loader import load_scenario

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.commissioning_fixtures import install_virtual_plant
from support.deploy_fixtures import create_equipment_file

# The tags to swap or the keys to override in the example's equipment file, and the expected first diagnosis.
INJECTED_FAULTS = {
    "quadruple_tank": [
        (("sensors", "level1", "level2"), "swapped"),
        (("actuators", "pump1", "pump2"), "swapped"),
        ({"sensors.level2.scaled": [200, 0]}, "reversed"),
        ({"actuators.pump2.scaled": [10, 0]}, "reversed"),
        ({"sensors.level2.unit": "cm"}, "units"),
        ({"actuators.pump2.scaled": [0, 100]}, "units"),
        ({"sensors.level1.order": "CDAB"}, "word order"),
        ({"actuators.pump1.order": "CDAB"}, "word order"),
    ],
    "gantry_crane": [
        ({"sensors.speed.input_register": 4, "sensors.angle.input_register": 2}, "swapped"),
        ({"actuators.drive.scaled": [400, -400]}, "reversed"),
        ({"sensors.angle.unit": "rad"}, "units"),
        ({"sensors.position.unit": "nm"}, "units"),
        ({"sensors.position.order": "CDAB"}, "word order"),
        ({"sensors.angle.order": "CDAB"}, "word order"),
    ],
    "pump_station": [
        ({"actuators.pump2": {"raw": [0, 1], "scaled": [1, 0]}}, "reversed"),
        ({"actuators.pump2.coil": 5}, "no response"),
        ({"sensors.level.unit": "cm"}, "units"),
        ({"sensors.level.order": "CDAB"}, "word order"),
    ],
}


def diagnose_fault(run_directory, equipment, fault, seed):
    manifest, true_equipment = load_policy(run_directory).manifest, create_equipment_file(None, equipment)
    if isinstance(fault, tuple):
        section, first_name, second_name = fault
        tags = equipment[section]
        swapped_tags = tags | {first_name: tags[second_name], second_name: tags[first_name]}
        faulty_equipment = create_equipment_file({}, equipment | {section: swapped_tags})
    else:
        faulty_equipment = create_equipment_file(fault, equipment)
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as state_directory:
        scenario = load_scenario(manifest.name)
        install_virtual_plant(patch, true_equipment, scenario, seed, manifest, 90 * manifest.period)
        result = check_wiring(
            run_directory, faulty_equipment, go_ahead=lambda _: True, state_dir=state_directory
        )
    diagnoses = result["mistakes"]
    return f"{diagnoses[0]['kind']} ({', '.join(diagnoses[0]['signals'])})" if diagnoses else "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_directory", help=f"a run of one of {', '.join(INJECTED_FAULTS)}")
    parser.add_argument("plant_count", nargs="?", type=int, default=10, help="per fault; default: 10")
    options = parser.parse_args()
    example, seeds = load_policy(options.run_directory).manifest.name, range(100, 100 + options.plant_count)
    equipment = yaml.safe_load(load_equipment(f"{example}.modbus").path.read_text())
    for actuator in equipment["actuators"].values():
        actuator["shed"] = "local"
    for fault, expected in [({}, "passed"), *INJECTED_FAULTS[example]]:
        counts = Counter(diagnose_fault(options.run_directory, equipment, fault, seed) for seed in seeds)
        print(f"{fault or 'correct wiring'}: expected {expected}, got {dict(counts)}", flush=True)


if __name__ == "__main__":
    main()
