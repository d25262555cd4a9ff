"""Derives an independent seed per purpose, so that training never draws the held-out episodes."""

from enum import IntEnum

import numpy as np


class SeedPurpose(IntEnum):
    BASELINE = 1
    CALIBRATION = 2
    TRAINING = 3
    VALIDATION = 4
    EXPORT = 5
    ACCEPTANCE = 6
    STUDY = 7


def derive_seed(seed: int, purpose: SeedPurpose, *stream_indices: int) -> int:
    return int(np.random.SeedSequence([seed, purpose, *stream_indices]).generate_state(1)[0] >> 1)
