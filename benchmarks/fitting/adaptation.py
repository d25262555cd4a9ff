"""Measures the figures of docs/adapting.md.

A policy trained on an example is deployed through the scan loop on a twin far outside its training ranges,
and is adapted once. It is compared with a policy trained directly around that twin. Runs that are already in
the output directory are reused.
"""

import argparse
import time
from pathlib import Path

import yaml

from bumpless.api import adapt, deploy, run
from bumpless.deploy.policy_file import PolicyFile
from bumpless.plant.scenario.loader import apply_changes, load_scenario
from bumpless.policies.device_setup import limit_to_one_thread
from bumpless.policies.evaluation.acceptance import (
    build_held_out_batch,
    run_baseline_trial,
)
from bumpless.policies.evaluation.trials import run_supervised_trial
from bumpless.sims.stage_resolver import resolve_stages

# The twin's parameters and delays. The `direct` policy is trained with the example's variation around them.
CASES = {
    "quadruple_tank": (
        {"gain1": 2.3, "gain2": 2.3},  # Trained for 2.9 to 3.8.
        {"pump1": 12.0, "pump2": 12.0},  # Trained for 0 to 5 s.
    ),
}
EPISODE_COUNT = 5


def measure_adaptation(name: str, output_directory: Path, effort: float) -> None:
    example, (values, delays) = load_scenario(name, {"training.effort": effort}), CASES[name]
    centering_changes = {f"parameters.{key}.value": value for key, value in values.items()}
    for key, delay in delays.items():
        half_width = (example.actuators[key].delay[1] - example.actuators[key].delay[0]) / 2
        centering_changes[f"actuators.{key}.delay"] = [delay - half_width, delay + half_width]
    direct = apply_changes(example, centering_changes)
    no_variation = {f"parameters.{key}.vary": None for key in example.parameters}
    twin = apply_changes(
        direct, no_variation | {f"actuators.{key}.delay": delay for key, delay in delays.items()}
    )
    for scenario, run_directory in (
        (example, output_directory / "first"),
        (direct, output_directory / "direct"),
    ):
        if not (run_directory / "report.json").exists():
            run(scenario, run_directory, overwrite=True)
    (output_directory / "twin.yaml").write_text(yaml.safe_dump(twin.document.data, sort_keys=False))
    (output_directory / "equipment.yaml").write_text("{driver: simulated, scenario: twin.yaml}")

    def deploy_on_twin(run_name: str) -> dict:
        result = deploy(
            output_directory / run_name,
            output_directory / "equipment.yaml",
            engage=True,
            reset=True,
            duration=EPISODE_COUNT * example.episode,
            state_dir=output_directory / "state",
        )
        print(f"  {run_name} on the twin: {result['states']}, tripped: {result['tripped']}")
        return result

    print(name)
    recording, start_time = deploy_on_twin("first")["recording"], time.process_time()
    report = adapt(output_directory / "first", recording, output_directory / "adapted", overwrite=True)
    print(f"  adapted in {time.process_time() - start_time:.0f} CPU seconds; accepted: {report['accepted']}")
    print(*(f"  {difference['text']}" for difference in report["adaptation"]["differences"]), sep="\n")
    print(
        "  estimated",
        {key: round(estimate["value"], 4) for key, estimate in report["adaptation"]["parameters"].items()},
    )
    deploy_on_twin("adapted")
    costs, stage = {}, resolve_stages(twin)[-1]
    for run_name in ("first", "adapted", "direct"):
        policy_file = PolicyFile.load(output_directory / run_name)
        with limit_to_one_thread():
            trial = run_supervised_trial(build_held_out_batch(twin, stage), policy_file.manifest, policy_file)
            fallback_trial = run_baseline_trial(
                build_held_out_batch(twin, stage), policy_file.manifest, policy_file.manifest.fallback
            )
        costs[run_name] = trial.cost
        print(
            f"  {run_name}: cost {trial.cost:.4g}, {trial.trip_count} trips, "
            f"{trial.fallback_fraction:.1%} in fallback"
        )
        print(f"    its fallback alone: cost {fallback_trial.cost:.4g}, {fallback_trial.trip_count} trips")
    print(
        f"  recovered {(costs['first'] - costs['adapted']) / (costs['first'] - costs['direct']):.1%}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--effort", type=float, default=1.0)
    options = parser.parse_args()
    for case in options.cases:
        measure_adaptation(case, options.output_directory / case, options.effort)
