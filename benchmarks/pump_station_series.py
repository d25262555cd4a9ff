"""Writes configs/pump_station.csv: ten weeks of synthetic water demand and electricity prices.

Nothing in it was measured. Demand has a morning peak, which is later at weekends, and an evening peak. The
price is hourly, with an evening peak, a night-time minimum, and a midday dip proportional to that day's sun.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter

DAY_COUNT = 70


def compute_peak(hours, center, width):
    """A Gaussian of height 1 on the 24-hour circle."""
    return np.exp(-0.5 * (((hours - center + 12) % 24 - 12) / width) ** 2)


def sample_ar1(random, count, pole):
    """A first-order autoregressive series with unit variance."""
    return lfilter([np.sqrt(1 - pole**2)], [1, -pole], random.standard_normal(count))


def build_series():
    random = np.random.default_rng(1)
    times = pd.date_range("2025-03-03", periods=48 * DAY_COUNT + 1, freq="30min")
    hour, day = (times.hour + times.minute / 60).to_numpy(), np.arange(len(times)) // 48
    is_weekend = times.day_of_week >= 5

    profile = 0.35 + 0.75 * compute_peak(hour, 7.5 + 2 * is_weekend, 1.6)
    profile += 0.6 * compute_peak(hour, 13, 4)
    profile += 0.7 * compute_peak(hour, 19.5, 2)
    demand = 120 * profile / profile.mean() * (1 + 0.08 * sample_ar1(random, DAY_COUNT + 1, 0.7)[day])
    demand *= 1 + 0.07 * sample_ar1(random, len(times), 0.7)

    whole_hour, sun = np.floor(hour), random.random(DAY_COUNT + 1)[day]
    peaks = 0.07 * compute_peak(whole_hour, 8, 1.5) + 0.17 * compute_peak(whole_hour, 19, 2)
    price = 0.18 - 0.06 * compute_peak(whole_hour, 3, 2.5) - 0.1 * sun * compute_peak(whole_hour, 13, 2.2)
    price += peaks * np.where(is_weekend, 0.6, 1)
    price += 0.018 * sample_ar1(random, 24 * DAY_COUNT + 1, 0.93)[np.arange(len(times)) // 2]

    columns = {"Time": times.strftime("%Y-%m-%d %H:%M"), "Hour": hour}
    return pd.DataFrame(
        columns | {"Demand [m3/h]": demand.round().astype(int), "Price [EUR/kWh]": price.round(3)}
    )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    build_series().to_csv(Path(__file__).parents[1] / "configs/pump_station.csv", index=False)
