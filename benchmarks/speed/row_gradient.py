"""The polish's gradient updates with the default network, against the reference.

A step is one new period of one plant, simulated and differentiated. The rate includes the optimizer and the
episode resets, and excludes compilation.
"""

import tempfile
from functools import partial
from statistics import median

from tables import format_ratio

EXAMPLES = ("quadruple_tank", "reactor")
TARGET = 10


def measure_gradient_rate(checkout, example):
    with tempfile.TemporaryDirectory() as empty_cache:
        return checkout.run_worker("worker_gradient", empty_cache, version=checkout.name, example=example)


def measure_rows(context):
    for example in context.select_cases(EXAMPLES):
        results = {context.reference: [], context.current: []}
        for index in range(context.repeat_count):
            for checkout, samples in results.items():
                key = f"{checkout.name}/gradient/{example}/{index}"
                samples.append(
                    context.load_or_measure(key, partial(measure_gradient_rate, checkout, example))
                )
        reference, current = (
            {name: median(sample[name] for sample in samples) for name in samples[0]}
            for samples in results.values()
        )
        columns = {
            "Steps per CPU second": ("steps_per_s", ",.0f"),
            "Updates per CPU second": ("updates_per_s", ".3g"),
            "Periods per update": ("window_periods", ".0f"),
            "Plants": ("plant_count", ".0f"),
            "Weights": ("weight_count", ",.0f"),
            "Setup and compilation, s": ("setup_s", ".1f"),
        }
        yield {
            "Example (reference, current)": f"`{example}`",
            **{
                title: f"{reference[key]:{spec}}, {current[key]:{spec}}"
                for title, (key, spec) in columns.items()
            },
            "Speedup": format_ratio(current["steps_per_s"] / reference["steps_per_s"], TARGET),
        }
