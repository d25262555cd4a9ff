"""The values of `training.algorithm`. Entries name their code, so validating a scenario imports none."""

from typing import NamedTuple


class AlgorithmEntry(NamedTuple):
    builder_path: str  # MODULE:NAME of a callable (RlEnvironment, Actor, LearnerSettings) -> Learner.
    environment_count: int
    sample_budget: int  # Per stage. It is lower for an algorithm that does more work on each sample.
    is_continuous: bool = True  # It trains continuous actuators.
    is_discrete: bool = False  # It trains actuators with levels.
    is_recurrent: bool = False  # Its actor has a hidden state.


_MODULE = "bumpless.policies.rl.algorithms"
ALGORITHMS = {
    "ppo": AlgorithmEntry(f"{_MODULE}:build_ppo", 256, 100_000, is_discrete=True),
    "trpo": AlgorithmEntry(f"{_MODULE}:build_trpo", 256, 44_000, is_discrete=True),
    "ddpg": AlgorithmEntry(f"{_MODULE}:build_ddpg", 128, 24_000),
    "td3": AlgorithmEntry(f"{_MODULE}:build_td3", 128, 24_000),
    "sac": AlgorithmEntry("bumpless.policies.rl.off_policy:SacLearner", 128, 13_000),
    "a2c": AlgorithmEntry(f"{_MODULE}:build_a2c", 256, 133_000),
    "recurrent_ppo": AlgorithmEntry(f"{_MODULE}:build_recurrent_ppo", 256, 40_000, is_recurrent=True),
    "dqn": AlgorithmEntry(f"{_MODULE}:build_dqn", 128, 40_000, is_continuous=False, is_discrete=True),
    "qrdqn": AlgorithmEntry(f"{_MODULE}:build_qrdqn", 128, 27_000, is_continuous=False, is_discrete=True),
}


def list_algorithms(has_discrete_actuators: bool) -> list[str]:
    return [
        name
        for name, entry in ALGORITHMS.items()
        if (entry.is_discrete if has_discrete_actuators else entry.is_continuous)
    ]
