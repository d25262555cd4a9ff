import pytest

from support import deploy_fixtures as fixtures
from support.loop_harness import SLOW_SPEED, serve_twin
from support.ports import allocate_port


@pytest.fixture(autouse=True)
def state_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("BUMPLESS_STATE_DIR", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture(scope="session")
def policy_path(tmp_path_factory):
    """A policy file beside its scenario, as in a run directory."""
    run_directory = tmp_path_factory.mktemp("run")
    fixtures.write_yaml(run_directory / "scenario.yaml", fixtures.SCENARIO)
    (run_directory / "policy.onnx").write_bytes(fixtures.create_policy_bytes())
    return run_directory / "policy.onnx"


@pytest.fixture
def served_twin(tmp_path):
    with serve_twin(fixtures.write_equipment_file(tmp_path, {"port": allocate_port()}), tmp_path) as twin:
        yield twin


@pytest.fixture
def slow_twin(tmp_path):
    with serve_twin(
        fixtures.write_equipment_file(tmp_path, {"port": allocate_port()}), tmp_path, speed=SLOW_SPEED
    ) as twin:
        yield twin
