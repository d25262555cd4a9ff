"""A sweep's search space, and the sampling of candidates from it with Optuna."""

import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, Self

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from pydantic import BaseModel

from ...plant.errors import InputError
from ...plant.scenario.loader import load_scenario
from ...plant.scenario.root_model import Scenario
from ...plant.sweep_types import Settings

# These affect only the controller. Others change the plant or the cost, which makes scores incomparable.
SWEEPABLE_SECTIONS = ("training", "baseline", "fallback", "stages")
_RANDOM_TRIAL_COUNT = 6  # Before Optuna's TPE model is used.
_MAX_DUPLICATES = 100  # The space counts as exhausted after this many consecutive duplicate samples.


class NumericRange(BaseModel):
    """Sampled as integers if both ends are integers, and logarithmically if `high` >= 10 * `low` > 0."""

    low: int | float
    high: int | float


class SearchSpace(BaseModel):
    keys: dict[str, NumericRange | list[Any]]

    @classmethod
    def parse_settings(cls, settings: Mapping[str, Any], scenario: Scenario) -> Self:
        """Each value of `settings` is a list of choices or a (low, high) tuple, validated on `scenario`."""
        keys: dict[str, NumericRange | list[Any]] = {}
        for key, values in settings.items():
            if key.partition(".")[0] not in SWEEPABLE_SECTIONS or key == "training.seed":
                raise InputError(
                    f"cannot sweep {key}: only keys under {', '.join(SWEEPABLE_SECTIONS)}, except "
                    "training.seed, leave the costs comparable"
                )
            if not isinstance(values, list | tuple) or not values:
                raise InputError(f"{key}: expected a list of values to try, or a low and a high")
            for value in values:
                if _dump_last_stage(load_scenario(scenario, {key: value})) != _dump_last_stage(scenario):
                    raise InputError(f"cannot sweep {key}: it changes the last stage, which scores the runs")
            keys[key] = values if isinstance(values, list) else _parse_range(key, values)
        return cls(keys=keys)

    @property
    def size(self) -> float:
        sizes = (len(domain) if isinstance(domain, list) else math.inf for domain in self.keys.values())
        return math.prod(sizes)


class CandidateSampler:
    """A grid search if `max_trials` covers the space, and otherwise Optuna's TPE sampler."""

    def __init__(self, space: SearchSpace, max_trials: int, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._domains, self._is_exhaustive = space.keys, space.size <= max_trials
        self._distributions = {key: _build_distribution(domain) for key, domain in space.keys.items()}
        self._sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIAL_COUNT, seed=seed)

    def iter_candidates(self, costs: list[tuple[Settings, float]]) -> Iterator[Settings]:
        """The study is rebuilt from `costs`, so that a sweep stores no Optuna state."""
        if self._is_exhaustive:
            for values in product(*self._domains.values()):
                yield dict(zip(self._domains, values, strict=True))
            return
        study = optuna.create_study(sampler=self._sampler)
        for settings, cost in costs:
            if settings:
                params = {key: self._encode_value(key, value) for key, value in settings.items()}
                trial = optuna.create_trial(params=params, distributions=self._distributions, value=cost)
                study.add_trial(trial)
        # TPE may keep proposing a duplicate, so later samples come from an empty study and are random.
        for source in (study, *[optuna.create_study(sampler=self._sampler)] * _MAX_DUPLICATES):
            params = source.ask(self._distributions).params
            yield {key: self._decode_value(key, value) for key, value in params.items()}

    def _encode_value(self, key: str, value: Any) -> Any:
        return domain.index(value) if isinstance(domain := self._domains[key], list) else value

    def _decode_value(self, key: str, value: Any) -> Any:
        if isinstance(domain := self._domains[key], list):
            return domain[value]
        # Three significant digits are easy to copy into the scenario.
        return value if isinstance(value, int) else min(max(float(f"{value:.3g}"), domain.low), domain.high)


def _build_distribution(domain: NumericRange | list[Any]) -> BaseDistribution:
    if isinstance(domain, list):  # Choices are sampled by index, because Optuna accepts only scalars.
        return CategoricalDistribution(range(len(domain)))
    is_logarithmic = domain.low > 0 and domain.high >= 10 * domain.low
    if isinstance(domain.low, int) and isinstance(domain.high, int):
        return IntDistribution(domain.low, domain.high, log=is_logarithmic)
    return FloatDistribution(domain.low, domain.high, log=is_logarithmic)


def _parse_range(key: str, ends: tuple[Any, ...]) -> NumericRange:
    if len(ends) != 2 or not all(type(end) in (int, float) for end in ends) or not ends[0] < ends[1]:
        raise InputError(f"{key}: a range is two numbers without units, the lower first; got {ends}")
    return NumericRange(low=ends[0], high=ends[1])


def _dump_last_stage(scenario: Scenario) -> list[dict[str, Any]]:
    return [stage.model_dump(exclude={"budget", "until"}) for stage in scenario.stages[-1:]]
