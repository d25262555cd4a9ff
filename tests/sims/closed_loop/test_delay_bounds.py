import math

import pytest

from bumpless.plant.expressions import Expression
from bumpless.sims.closed_loop.delay_bounds import compute_upper_bounds

SPANS = {"flow": (0.5, 2.0), "speed": (0.0, 3.0), "level": (-math.inf, math.inf)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("10 / flow", 20),
        ("10 / max(speed, 0.25)", 40),
        ("clip(level, 1, 7)", 7),
        ("sqrt(flow) ** 2", 2),
        ("10 / speed", math.inf),
        ("level", math.inf),
        ("5 if flow > 1 else 9", math.inf),
        ("sqrt(level)", math.inf),
        ("flow % 3", math.inf),
    ],
)
def test_a_delay_is_bounded_over_the_spans_or_reported_as_unbounded(text, expected):
    assert compute_upper_bounds({"time": Expression.parse(text).term}, SPANS)["time"] == pytest.approx(
        expected
    )
