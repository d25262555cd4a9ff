"""The whole `bumpless run` of each example with default settings, against the reference.

Both speedups are over the reference's time with a warm cache. The costs are measured afterwards, so that they
do not depend on either version's acceptance: both policy files run the same episodes in the current
simulator, behind the limiter alone.
"""

from statistics import geometric_mean

from context import BUILD_DIRECTORY
from tables import format_ratio
from whole_run import measure_cold_and_warm_runs, measure_run

from bumpless.plant.scenario.loader import list_example_paths

TARGET = 4
COST_TOLERANCE = 0.01


def measure_example(context, checkout, example):
    run_directory = BUILD_DIRECTORY / "runs" / checkout.name / example

    def measure_time():
        if checkout is context.reference:
            checkout.measure_command("check", example)  # Compiles its equations.
            return measure_run(checkout, example, run_directory)
        return measure_cold_and_warm_runs(checkout, example, run_directory)

    result = context.load_or_measure(f"{checkout.name}/examples/{example}", measure_time)
    # The key includes the run's CPU time, so that a repeated run is scored again.
    score = context.load_or_measure(
        f"current/score/{checkout.name}/{example}/{result['cpu_s']:.3f}",
        lambda: context.current.run_worker(
            "worker_policy_cost", example=example, run_directory=run_directory
        ),
    )
    return result | score


def format_verdict(result):
    verdict = "accepted" if result["accepted"] else "**rejected**"
    return f"{verdict}, {result['cost']['policy'] / result['cost']['baseline']:.3f}"


def measure_rows(context):
    speedups, cost_ratios = [], []
    for example in context.select_cases(list_example_paths()):
        reference, current = (
            measure_example(context, checkout, example) for checkout in (context.reference, context.current)
        )
        speedups.append([reference["cpu_s"] / current[key] for key in ("cpu_s", "cold_cpu_s")])
        cost_ratios.append(current["common_cost"] / reference["common_cost"])
        yield {
            "Example": f"`{example}`",
            "Reference, CPU s": f"{reference['cpu_s']:.1f}",
            "Warm, CPU s": f"{current['cpu_s']:.1f}",
            "Cold, CPU s": f"{current['cold_cpu_s']:.1f}",
            "Warm speedup": format_ratio(speedups[-1][0], 1),
            "Cold speedup": format_ratio(speedups[-1][1], 1),
            "Reference's cost": f"{reference['common_cost']:.4g}",
            "Cost": f"{current['common_cost']:.4g}",
            "Change": f"{cost_ratios[-1] - 1:+.1%}" + " **missed**" * (cost_ratios[-1] > 1 + COST_TOLERANCE),
            "Reference's verdict, cost over baseline's": format_verdict(reference),
            "Verdict, cost over baseline's": format_verdict(current),
        }
    if speedups:
        warm, cold = map(geometric_mean, zip(*speedups, strict=True))
        yield {
            "Geometric mean of": f"{len(speedups)} examples",
            "Warm speedup": format_ratio(warm, TARGET),
            "Cold speedup": format_ratio(cold),
            "Change of cost": f"{geometric_mean(cost_ratios) - 1:+.1%}",
        }
