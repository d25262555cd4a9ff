"""The values of `baseline.type`. Entries name their code, so validating a scenario imports none."""

from typing import NamedTuple


class BaselineEntry(NamedTuple):
    # MODULE:NAME of a callable that takes a `DesignRequest`. It returns the designs to tune, or the law
    # itself if the scenario fixes every setting.
    builder_path: str
    law_type: str  # The `type` under which its laws are stored.
    is_continuous: bool = True  # It runs continuous actuators.
    is_discrete: bool = False  # It runs actuators with levels.
    is_auto: bool = True  # `type: auto` tries it.


_PACKAGE = "bumpless.policies.baselines"
BASELINES = {
    "pid": BaselineEntry(f"{_PACKAGE}.pid:build_pid_designs", "pid"),
    "lqr": BaselineEntry(f"{_PACKAGE}.lqr:build_lqr_designs", "lqr"),
    "hysteresis": BaselineEntry(
        f"{_PACKAGE}.hysteresis:build_hysteresis_designs", "hysteresis", is_continuous=False, is_discrete=True
    ),
    "expression": BaselineEntry(
        f"{_PACKAGE}.design:build_expression_law", "expression", is_discrete=True, is_auto=False
    ),
}


def list_baselines(has_discrete_actuators: bool) -> list[str]:
    return [
        name
        for name, entry in BASELINES.items()
        if (entry.is_discrete if has_discrete_actuators else entry.is_continuous)
    ]
