"""Steps per CPU second of learning with equal hyperparameters, and of whole environments."""

from functools import partial

from tables import build_comparison_row

LIBRARY_LABELS = {"stable_baselines3": "SB3", "sb3_contrib": "SB3", "sbx": "SBX"}
LIBRARIES = {
    "ppo": ("stable_baselines3", "sbx"),
    "trpo": ("sb3_contrib",),
    "ddpg": ("stable_baselines3", "sbx"),
}


def measure_rows(context):
    build_row = partial(build_comparison_row, unit="steps/s", is_rate=True)
    measure_peer = partial(context.run_peer, "rl_peers", "peer_rates")

    def measure_workload(workload):
        measure = partial(context.current.run_worker, "worker_rates", workload=workload)
        return context.load_or_measure(f"current/rates/{workload}", measure)

    for algorithm, libraries in LIBRARIES.items():
        rates = {LIBRARY_LABELS[name]: measure_peer(library=name, algorithm=algorithm) for name in libraries}
        fastest, note = (
            max(rates, key=rates.get),
            ", ".join(f"{label} {rate:.4g}" for label, rate in rates.items()),
        )
        yield build_row(
            algorithm,
            measure_workload(algorithm),
            f"{fastest} on EnvPool",
            rates[fastest],
            target=2,
            note=note,
        )
    reactor_rate, pcgym_rate = measure_workload("reactor"), measure_peer(library="pcgym")
    yield build_row("The reactor's environment", reactor_rate, "PC-Gym", pcgym_rate, target=500)
    crane_rate, mujoco_rate = measure_workload("gantry_crane"), measure_workload("bare_mujoco")
    yield build_row("The crane's environment", crane_rate, "Bare `mujoco.batch`", mujoco_rate, target=0.8)
