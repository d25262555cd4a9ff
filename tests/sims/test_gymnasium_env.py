import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers.vector import NormalizeObservation, RecordEpisodeStatistics
from stable_baselines3.common.env_checker import check_env as check_for_sb3

from bumpless.sims.gymnasium_env import ScenarioEnv, ScenarioVectorEnv
from support.plant_fixtures import LAG, load_scenario_text


@pytest.mark.filterwarnings("error", "ignore:.*alternative render modes")
@pytest.mark.parametrize(
    ("name", "stage"), [("quadruple_tank", None), ("gantry_crane", "rough"), ("gantry_crane", None)]
)
def test_both_checkers_pass(name, stage):
    env = ScenarioEnv(name, stage)
    check_env(env)
    check_for_sb3(env)
    assert env.action_space.shape == (len(env._environment.plant_batch.scenario.actuators),)


def test_the_vector_env_restarts_in_the_same_step_and_repeats_with_its_seed(tmp_path):
    env = ScenarioVectorEnv(
        load_scenario_text(tmp_path, LAG, {"limits.y.trip": [-1, 14]}), 3, autoreset_mode="SameStep"
    )
    first, _ = env.reset(seed=1)
    actions = np.array([[-0.5], [-0.4], [1]], dtype=np.float32)
    failures = 0
    for step in range(1, 41):
        observation, reward, terminated, truncated, info = env.step(actions)
        assert observation in env.observation_space
        assert truncated.tolist() == [step == 40, step == 40, False]
        assert not terminated[:2].any()
        assert (reward[terminated] == 0).all()
        assert (reward[~terminated] > 0).all()
        failures += terminated[2]
    assert failures > 2
    assert (info["final_obs"][:2] != observation[:2]).any(axis=1).all()
    assert (env.reset(seed=1)[0] == first).all()


def test_the_default_vector_env_restarts_in_the_next_step_under_gymnasiums_wrappers(tmp_path):
    env = RecordEpisodeStatistics(
        NormalizeObservation(ScenarioVectorEnv(load_scenario_text(tmp_path, LAG), 2))
    )
    env.reset(seed=0)
    steps = [env.step(np.full((2, 1), -0.5, dtype=np.float32)) for _ in range(82)]
    assert [index for index, step in enumerate(steps) if step[3].all()] == [39, 80]
    assert [index for index, step in enumerate(steps) if not step[1].any()] == [40, 81]
    assert steps[80][4]["episode"]["l"].tolist() == [40, 40]


def test_reset_mask_restarts_only_the_selected_environments(tmp_path):
    env = ScenarioVectorEnv(load_scenario_text(tmp_path, LAG), 3, autoreset_mode="Disabled")
    actions, options = np.full((3, 1), -0.5, dtype=np.float32), {"reset_mask": np.array([False, True, False])}
    env.reset(seed=0)
    before = [env.step(actions)[0] for _ in range(10)][-1]
    after = env.reset(seed=7, options=options)[0]
    assert (after != before).any(axis=1).tolist() == [False, True, False]
    assert (env.reset(seed=7, options=options)[0] == after).all()
    assert [env.step(actions)[3] for _ in range(30)][-1].tolist() == [True, False, True]
    with pytest.raises(ResetNeeded, match=r"\[0, 2\]"):
        env.step(actions)
    with pytest.raises(ValueError, match="reset_mask must have"):
        env.reset(options={"reset_mask": np.array([True])})


@pytest.mark.parametrize("income", [{"costs.income": "-100 * x"}, {"stores.stock": "1000 * x"}])
def test_with_an_income_the_reward_stays_in_range_and_falls_as_the_cost_rises(tmp_path, income):
    env = ScenarioVectorEnv(load_scenario_text(tmp_path, LAG, income), 16)
    env.reset(seed=0)
    steps = [env.step(np.linspace(-0.9, 0.8, 16, dtype=np.float32)[:, None]) for _ in range(12)]
    rewards, costs = np.ravel([step[1] for step in steps]), np.ravel([step[4]["cost"] for step in steps])
    assert costs.min() < -100
    assert 0 < rewards.min() < rewards.max() <= 1
    assert (np.diff(rewards[costs.argsort()]) <= 0).all()
