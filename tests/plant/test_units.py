"""Units as industry writes them. Expected factors follow from the definitions in NIST SP 811."""

import math

import pytest

from bumpless.plant.unit_spellings import AMBIGUOUS_SPELLINGS, generate_spellings
from bumpless.plant.units import get_conversion

INCH, POUND, GRAVITY, BTU = 0.0254, 0.45359237, 9.80665, 1055.056
GALLON = 231 * INCH**3
PSI = POUND * GRAVITY / INCH**2


@pytest.mark.parametrize(
    ("source", "target", "scale"),
    [
        ("bbl/d", "m3/h", 42 * GALLON / 24),
        ("BPD", "m³/h", 42 * GALLON / 24),
        ("gpm", "L/s", 1000 * GALLON / 60),
        ("imp gal/min", "l/min", 4.54609),
        ("mt/h", "kg/h", 1000),
        ("T/H", "kg/s", 1 / 3.6),
        ("klb/hr", "t/h", POUND),
        ("MMBtu/h", "kW", 1000 * BTU / 3600),
        ("M3/H", "L/S", 1 / 3.6),
        ("KW", "MW", 1e-3),
        ("mW", "MW", 1e-9),
        ("MNm", "kN·m", 1e3),
        ("lb-ft", "N m", 12 * INCH * POUND * GRAVITY),
        ("kg/cm2", "kPa", 10 * GRAVITY),
        ("psig", "bar(g)", PSI / 1e5),
        ("PSIA", "kPaa", PSI / 1e3),
        ("in WC", "Pa", 1000 * INCH * GRAVITY),
        ("Nm³/min", "Nm3/h", 60),
        ("EUR/MWh", "EUR/kWh", 1e-3),
        ("ton/d", "ton/h", 1 / 24),
        ("kJ/kg.K", "J/(kg*K)", 1e3),
        ("m.s-2", "g", 1 / GRAVITY),
        ("g", "kg", 1e-3),
        ("µF", "F", 1e-6),
        ("°F/min", "K/s", 1 / 1.8 / 60),
        ("delta_degF", "K", 1 / 1.8),
        ("r/min", "rad/s", math.tau / 60),
        ("millimetres", "inch", 1e-3 / INCH),
        ("%", "1", 0.01),
        ("dBm", "dBm", 1),
    ],
)
def test_spelling_converts_by_its_definition(source, target, scale):
    assert get_conversion(source, target) == pytest.approx((scale, 0), rel=1e-6)
    assert get_conversion(target, source) == pytest.approx((1 / scale, 0), rel=1e-6)


@pytest.mark.parametrize("celsius", ["degC", "C", "°C", "ºC", "℃", "Deg C", "DEGC", "degrees C"])
def test_temperature_converts_with_its_offset(celsius):
    assert get_conversion(celsius, "F") == pytest.approx((1.8, 32))
    assert get_conversion(celsius, "K") == pytest.approx((1, 273.15))


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("Mlb/h", "kg/h", "write klb or MMlb"),
        ("MLB/HR", "kg/h", "write klb or MMlb"),
        ("MBtu/h", "kW", "write kBtu or MMBtu"),
        ("Mm3/d", "m3/h", "'Mm3' is ambiguous"),
        ("ton/h", "kg/h", "write tonne or short_ton or long_ton"),
        ("mw", "kW", "write MW or mW"),
        ("dBm", "mW", "logarithmic"),
        ("dB", "%", "logarithmic"),
        ("psig", "bar", "gauge"),
        ("barg", "bara", "gauge"),
        ("delta_degF", "degC", "temperature difference"),
        ("Nm3/h", "m3/h", "different things"),
        ("scfm", "Nm3/h", "different things"),
        ("1000 kg/h", "kg/h", "unknown unit"),
        ("kg/(m", "kg/m", "unknown unit"),
        ("m*" * 500 + "m", "m", "at most 60 characters"),
    ],
)
def test_ambiguous_or_incompatible_unit_is_refused(source, target, message):
    for pair in ((source, target), (target, source)):
        with pytest.raises(ValueError, match=f"cannot convert .*{message}"):
            get_conversion(*pair)


def test_every_suggested_alternative_is_an_accepted_spelling():
    accepted = {spelling for spelling, _ in generate_spellings()}
    suggested = {
        spelling.partition("/")[0].removesuffix("3")
        for text in AMBIGUOUS_SPELLINGS.values()
        for spelling in text.split()
    }
    assert suggested <= accepted
    assert accepted.isdisjoint(AMBIGUOUS_SPELLINGS)
