import operator

import jax
import numpy as np
import pytest

from bumpless.deploy.control.controller import Controller, ResidualPolicySpec
from bumpless.deploy.control.features import FeatureSpec
from bumpless.plant.scenario.training_options import PidLoop
from bumpless.policies.baselines.linear_plant import linearize_plant
from bumpless.policies.baselines.pid import PidDesign
from bumpless.policies.rl.torch_actors import Actor
from bumpless.sims.closed_loop import compilation
from bumpless.sims.closed_loop.rollout import LimitedController, run_episodes
from bumpless.sims.stage_resolver import resolve_stages
from support.plant_fixtures import LAG, create_plant_batch, force_tier, load_scenario_text

pytestmark = pytest.mark.filterwarnings("error")


def compute_product_without_memory_cache():
    compilation._load_executable.cache_clear()
    return compilation.compile_function(operator.mul)(np.arange(3.0), np.full(3, 2.0)).tolist()


def test_new_gains_and_weights_need_no_compilation(tmp_path, monkeypatch):
    scenario = load_scenario_text(tmp_path, LAG)
    plant = linearize_plant(scenario, resolve_stages(scenario)[-1], {})
    residual_policy = ResidualPolicySpec(authority=[0.3], features=FeatureSpec.derive_from_settling_time(20))

    def compute_cost(gain, bias, seed):
        law = PidDesign(plant, {"u": PidLoop(gain=gain, integral_time=5)}).build_law({})
        controller = Controller(plant.signal_spec, law, residual_policy)
        actor = Actor(controller.network_input_size, [1.0])
        actor.last.bias.data[:] = bias
        controller.network = actor.get_network()
        control = LimitedController(controller, plant.signal_spec)
        return run_episodes(create_plant_batch(scenario, 4, seed), control).cost.mean()

    settings = [(0.2, 0.0, 0), (0.7, 0.0, 0), (0.2, 0.5, 0), (0.2, 0.0, 1)]
    force_tier(monkeypatch, is_compiled=False)
    expected = [compute_cost(*row) for row in settings]
    assert len(set(np.round(expected, 2))) == len(settings)
    force_tier(monkeypatch, is_compiled=True)
    compilation._load_executable.cache_clear()
    compute_cost(*settings[0])
    executable_count = compilation._load_executable.cache_info().misses
    assert [compute_cost(*row) for row in settings] == pytest.approx(expected, rel=1e-4)
    assert compilation._load_executable.cache_info().misses == executable_count > 0


def test_cached_code_is_loaded_without_tracing(tmp_path, monkeypatch):
    monkeypatch.setenv("BUMPLESS_CACHE", str(tmp_path))
    compute_product_without_memory_cache()
    monkeypatch.delattr(jax, "jit")
    assert compute_product_without_memory_cache() == [0, 2, 4]


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[:-20], lambda data: data[:200] + bytes(8) + data[208:]],
    ids=["empty", "truncated", "overwritten"],
)
def test_a_corrupt_cache_file_is_replaced_silently(tmp_path, monkeypatch, capfd, corrupt):
    monkeypatch.setenv("BUMPLESS_CACHE", str(tmp_path))
    compute_product_without_memory_cache()
    (path,) = tmp_path.iterdir()
    path.write_bytes(corrupted := corrupt(path.read_bytes()))
    assert compute_product_without_memory_cache() == [0, 2, 4]
    assert path.read_bytes() != corrupted
    assert capfd.readouterr() == ("", "")


def test_an_unwritable_cache_directory_is_skipped_silently(tmp_path, monkeypatch, capfd):
    (tmp_path / "file").touch()
    monkeypatch.setenv(
        "BUMPLESS_CACHE", str(tmp_path / "file" / "cache")
    )  # Below a file, which stops root too.
    assert compute_product_without_memory_cache() == [0, 2, 4]
    assert capfd.readouterr() == ("", "")
