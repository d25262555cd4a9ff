import pytest

from bumpless.sims.closed_loop import compilation
from bumpless.sims.twin.service import TwinService
from bumpless.sims.twin.twin import Twin
from support import deploy_fixtures as fixtures
from support.plant_fixtures import force_tier
from support.ports import allocate_port

DELAY_AND_STICTION = {"plant.rates.h": "2 * delay(pump, 0.3) - h", "actuators.heater.stiction": 0.5}


def count_executables():
    return compilation._load_executable.cache_info().misses


@pytest.mark.parametrize(("speed", "expected_count"), [(0.01, 0), (10_000, 1)])
def test_a_served_twin_compiles_before_it_listens_or_never(tmp_path, monkeypatch, speed, expected_count):
    scenario = fixtures.create_scenario(DELAY_AND_STICTION)
    file, counts = fixtures.create_equipment_file({"port": allocate_port()}), []
    force_tier(monkeypatch, is_compiled=False)
    twin, reference = (Twin(scenario, file, lambda _: None) for _ in range(2))
    twin.plant_batch._step_plant.threshold = 10_000  # Tiered execution would compile within the run.
    service = TwinService(twin, speed, tmp_path, None, lambda _: None)
    compilation._load_executable.cache_clear()

    def run_scans():
        counts.append(count_executables())
        assert twin.scan_count == 1
        twin.run_until(200 * twin.scan_period_s)
        counts.append(count_executables())
        service.request_stop()

    service.run(on_ready=run_scans)
    assert counts == [expected_count] * 2
    reference.run_until(twin.time_s)
    assert twin.plant_batch.measured == pytest.approx(reference.plant_batch.measured, rel=1e-6)
