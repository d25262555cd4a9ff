"""`bumpless-edge`, installed on its own. `.ci/run` makes that install and names it in BUMPLESS_EDGE."""

import os
import subprocess
import tomllib
from pathlib import Path

from support import deploy_fixtures as fixtures
from support.loop_harness import collect_result, wait_until
from support.paths import REPOSITORY_ROOT
from support.peer_processes import require_dependency


def test_the_edge_package_requires_the_same_versions_as_the_full_install():
    full, edge = (
        tomllib.loads((REPOSITORY_ROOT / name / "pyproject.toml").read_text())["project"]
        for name in (".", "deploy")
    )
    assert edge["version"] == full["version"]
    extras = [requirement for extra in edge["optional-dependencies"].values() for requirement in extra]
    assert {*edge["dependencies"], *extras} <= {
        requirement.split(";")[0] for requirement in full["dependencies"]
    }


def test_the_edge_package_controls_a_plant_with_no_training_stack(served_twin, policy_path, tmp_path):
    require_dependency(os.environ.get("BUMPLESS_EDGE"), "an install of bumpless-edge")
    programs = Path(os.environ["BUMPLESS_EDGE"]).absolute() / "bin"

    def run_command(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    for module_name in ("torch", "mujoco", "pybullet", "jax", "bumpless.sims"):
        assert "ModuleNotFoundError" in run_command(programs / "python", "-c", f"import {module_name}").stderr
    child = served_twin.start_engaged(policy_path, "--page", executable=programs / "bumpless", cwd=tmp_path)
    wait_until(
        lambda: (
            "ACTIVE"
            in run_command(programs / "bumpless", "control", "--equipment", served_twin.file.path).stdout
        )
    )
    result = collect_result(child)[1]
    assert result["ok"]
    assert run_command(programs / "bumpless", "replay", result["recording"]).returncode == 0
    assert (
        "Use the CPU" in run_command(programs / "bumpless", "bench", policy_path, "--seconds", "0.3").stdout
    )
    checked = run_command(programs / "bumpless", "wiring", policy_path, "--equipment", served_twin.file.path)
    assert "Nothing was written" in checked.stdout
    assert wait_until(served_twin.log.find_shed_time) > served_twin.log.find_grant_time()
    test = ("deploy", policy_path.parent, "--equipment", served_twin.file.path, "--excite", "steps")
    assert "The test takes control" in run_command(programs / "bumpless", *test, "--duration", "2.4").stderr
    written = run_command(programs / "bumpless", "plc", policy_path, "--equipment", served_twin.file.path)
    assert (
        written.stdout
        == run_command(fixtures.BUMPLESS, "plc", policy_path, "--equipment", served_twin.file.path).stdout
        != ""
    )
    refused = run_command(
        programs / "bumpless", "twin", policy_path.parent, "--equipment", served_twin.file.path
    )
    assert (refused.returncode, "the full `bumpless` install" in refused.stderr) == (2, True)
