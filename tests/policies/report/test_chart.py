"""Axis ranges, ticks and pixel coordinates, against values worked out by hand."""

import numpy as np
import pytest

from bumpless.policies.report.chart import WHOLE_AXIS, Chart, Marker, build_staircase


@pytest.mark.parametrize(
    ("x_range", "expected_labels"),
    [
        ((0, 1000), ["0", "200", "400", "600", "800", "1000"]),
        ((-0.31, 0.11), ["-0.3", "-0.2", "-0.1", "0", "0.1"]),
        ((0, 0.3), ["0", "0.1", "0.2", "0.3"]),
        ((101300, 101301), ["101300", "101300.2", "101300.4", "101300.6", "101300.8", "101301"]),
        ((0, 3e-6), ["0", "1e-06", "2e-06", "3e-06"]),
    ],
)
def test_ticks_are_round_numbers_at_their_scaled_offsets(x_range, expected_labels):
    offsets, labels = zip(*Chart("x", x_range=x_range).list_ticks(0, 400), strict=True)
    assert list(labels) == expected_labels
    assert offsets == pytest.approx(np.interp(list(map(float, labels)), x_range, (0, 400)), abs=0.05)


def test_categories_follow_a_reversed_axis():
    chart = Chart("x", y_range=(1.5, -0.5), y_categories=["top", "bottom"])
    assert chart.list_ticks(1, 100) == [(75, "top"), (25, "bottom")]


@pytest.mark.parametrize(
    ("values", "expected_range"),
    [
        ([0, 10, np.inf, np.nan], (-0.5, 10.5)),
        ([20, 20 + 1e-9], (19, 21)),
        ([0, 0], (-0.05, 0.05)),
        ([np.nan], (-0.05, 0.05)),
    ],
)
def test_the_range_covers_the_finite_values_and_is_never_empty(values, expected_range):
    chart = Chart("x")
    chart.add_line(0, values, "policy")
    assert chart.compute_range(1) == pytest.approx(expected_range)


def test_shapes_are_scaled_to_pixels_and_infinite_values_reach_the_edges():
    chart = Chart("x", x_range=(0, 2), y_range=(10, 20))
    chart.add_line(*build_staircase(np.arange(3.0), np.array([10.0, 15.0])), "policy")
    chart.add_area(WHOLE_AXIS, 12, 14, "range")
    chart.add_line([0, 1, 2], [10, np.nan, 20], "trip", Marker.CROSS)
    chart.add_line([], [], "operate", Marker.RING)
    assert chart.list_paths(200, 100) == [
        ("policy", "M0.0 0.0 100.0 0.0 100.0 50.0 200.0 50.0"),
        ("area range", "M0.0 20.0 200.0 20.0 200.0 40.0 0.0 40.0"),
        ("trip", f"M0.0 0.0{Marker.CROSS}M200.0 100.0{Marker.CROSS}"),
        ("operate", ""),
    ]
