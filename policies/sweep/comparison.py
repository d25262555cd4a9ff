"""Ranks candidates by their mean cost over seeds, and tests each against candidate 0."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import stats

from ...plant.sweep_types import CandidateSummary, Settings
from ..confidence import CONFIDENCE
from ..evaluation.acceptance import compute_mean_interval
from .sweep_directory import RunScore


def rank_candidates(
    candidates: Sequence[Settings], seeds: Sequence[int], scores: Mapping[tuple[int, int], RunScore]
) -> list[CandidateSummary]:
    """Sort by having an accepted run, then by having no failed run, then by mean cost."""
    rows: list[CandidateSummary] = []
    for index, settings in enumerate(candidates):
        if not (by_seed := {seed: scores[index, seed] for seed in seeds if (index, seed) in scores}):
            continue
        costs = np.array([score.cost for score in by_seed.values()])
        differences = [by_seed[seed].cost - scores[0, seed].cost for seed in by_seed if (0, seed) in scores]
        is_testable = index > 0 and len(differences) > 1
        row: CandidateSummary = {
            "candidate": index,
            "settings": settings,
            "costs": {str(seed): score.cost for seed, score in by_seed.items()},
            "cost": float(costs.mean()),
            "interval": compute_mean_interval(costs) if len(costs) > 1 else None,
            "accepted": sum(score.accepted for score in by_seed.values()),
            "best_seed": min(by_seed, key=lambda seed: (not by_seed[seed].accepted, by_seed[seed].cost)),
            "difference_interval": compute_mean_interval(np.array(differences)) if is_testable else None,
            "p_value": _compute_p_value(differences) if is_testable else None,
            "significant": False,
        }
        rows.append(row)
    _apply_holm_correction(rows)
    return sorted(rows, key=lambda row: (not row["accepted"], len(row["costs"]) < len(seeds), row["cost"]))


def _compute_p_value(differences: list[float]) -> float:
    """A paired t-test. It is undefined for `differences` with zero variance, which give 1."""
    return float(stats.ttest_1samp(differences, 0).pvalue) if np.ptp(differences) else 1.0


def _apply_holm_correction(rows: list[CandidateSummary]) -> None:
    """Adjust each `p_value` for multiple comparisons, and set `significant`."""
    p_values = sorted((row["p_value"], index) for index, row in enumerate(rows) if row["p_value"] is not None)
    adjusted = 0.0
    for rank, (p_value, index) in enumerate(p_values):
        adjusted = min(max(adjusted, (len(p_values) - rank) * p_value), 1.0)
        rows[index].update({"p_value": adjusted, "significant": adjusted < 1 - CONFIDENCE})
