"""The accepted spellings of units, and the Pint unit that each one stands for."""

from collections.abc import Iterator

_PREFIXES = {"n": "nano", "u": "micro", "m": "milli", "c": "centi", "d": "deci", "h": "hecto", "k": "kilo"}
_PREFIXES |= {"M": "mega", "G": "giga"}

# Pint unit: (symbols, the SI prefixes that they take, names that also take a plural and a spelled prefix).
_METRIC_UNITS = {
    "meter": ("m", "numcdk", "meter metre"),
    "gram": ("g", "umk", "gram"),
    "second": ("s", "num", "second sec"),
    "liter": ("l L", "umcdhk", "liter litre"),
    "mole": ("mol", "umk", "mole"),
    "molar": ("M", "um", "molar"),
    "radian": ("rad", "um", "radian"),
    "hertz": ("Hz", "mkM", "hertz"),
    "newton": ("N", "umkM", "newton"),
    "newton*meter": ("Nm", "mkM", ""),
    "pascal": ("Pa", "mhkMG", "pascal"),
    "bar": ("bar", "m", "bar"),
    "joule": ("J", "mkMG", "joule"),
    "watt_hour": ("Wh", "mkMG", ""),
    "calorie": ("cal", "kMG", "calorie"),
    "watt": ("W", "umkMG", "watt"),
    "volt_ampere": ("VA", "kM", ""),
    "volt": ("V", "umk", "volt"),
    "ampere": ("A", "numk", "ampere amp"),
    "ampere_hour": ("Ah", "m", ""),
    "coulomb": ("C", "m", "coulomb"),
    "ohm": ("Ohm ohm Ω", "mkM", "ohm"),
    "siemens": ("S", "um", "siemens"),
    "farad": ("F", "num", "farad"),
    "henry": ("H", "um", "henry"),
    "tesla": ("T", "um", "tesla"),
    "weber": ("Wb", "m", "weber"),
    "poise": ("P", "c", "poise"),
    "stokes": ("St", "c", "stokes"),
}

# Pint unit, with an optional factor: its spellings.
_OTHER_UNITS = {
    "micrometer": "micron microns",
    "inch": "in inch inches",
    "foot": "ft foot feet",
    "yard": "yd yard yards",
    "mile": "mi mile miles",
    "minute": "min mins minute minutes",
    "hour": "h hr hrs hour hours",
    "day": "d day days",
    "week": "wk week weeks",
    "year": "yr year years",
    "metric_ton": "t T mt te tonne tonnes metric_ton",
    "short_ton": "short_ton",
    "long_ton": "long_ton",
    "pound": "lb lbs lbm pound pounds",
    "1e3*pound": "klb",
    "1e6*pound": "MMlb",
    "ounce": "oz",
    "centimeter**3": "cc",
    "gallon": "gal gallon gallons USgal",
    "1e3*gallon": "kgal",
    "1e6*gallon": "MMgal",
    "imperial_gallon": "impgal UKgal",
    "oil_barrel": "bbl",
    "1e3*oil_barrel": "kbbl",
    "1e6*oil_barrel": "MMbbl",
    "megaliter": "megaliter megalitre",
    "foot**3": "cf",
    "liter/second": "lps",
    "liter/minute": "lpm",
    "liter/hour": "lph",
    "gallon/minute": "gpm USgpm",
    "gallon/hour": "gph",
    "1e6*gallon/day": "MGD",
    "imperial_gallon/minute": "igpm",
    "oil_barrel/day": "bpd",
    "foot**3/second": "cfs",
    "foot**3/minute": "cfm",
    "foot**3/hour": "cfh",
    "pound/hour": "pph",
    "1e3*pound/hour": "kpph",
    # Gas quantities at different reference conditions do not convert to one another or to a volume.
    "normal_cubic_meter": "Nm3",
    "standard_cubic_meter": "Sm3",
    "standard_cubic_foot": "scf",
    "1e3*standard_cubic_foot": "kscf",
    "1e6*standard_cubic_foot": "MMscf",
    "standard_cubic_foot/minute": "scfm",
    "standard_cubic_foot/hour": "scfh",
    "1e6*standard_cubic_foot/day": "MMscfd",
    "kilometer/hour": "kph",
    "mile/hour": "mph",
    "foot/minute": "fpm",
    "knot": "kn knot knots",
    "standard_gravity": "g",
    "degree": "deg ° degree degrees",
    "arcminute": "arcmin",
    "arcsecond": "arcsec",
    "turn": "rev r revolution revolutions turn turns",
    "turn/minute": "rpm",
    "turn/second": "rps",
    "force_kilogram": "kgf",
    "force_pound": "lbf",
    "force_ounce": "ozf",
    "psi": "psi psid",
    "atmosphere": "atm",
    "torr": "Torr",
    "millitorr": "mTorr",
    "mmHg": "mmHg",
    "inHg": "inHg",
    "0.1*cmH2O": "mmH2O mmWC mmWG",
    "cmH2O": "cmH2O",
    "100*cmH2O": "mH2O mWC",
    "2.54*cmH2O": "inH2O inWC inWG",
    "Btu": "Btu",
    "1e3*Btu": "kBtu",
    "1e6*Btu": "MMBtu",
    "horsepower": "hp horsepower",
    "kelvin": "K degK kelvin",
    "degC": "degC C celsius degree_Celsius",
    "degF": "degF F fahrenheit degree_Fahrenheit",
    "degR": "degR rankine",
    "delta_degC": "delta_degC",
    "delta_degF": "delta_degF",
    "percent": "% pct percent",
    "1e-3": "‰ permille",
    "1e-6": "ppm",
    "1e-9": "ppb",
    "1": "1",
}
# The atmosphere's pressure depends on the site, so gauge and absolute pressures are separate dimensions.
PRESSURE_REFERENCES = {"g": "gauge_pressure", "a": "absolute_pressure"}
_GAS_QUANTITIES = ("normal_cubic_meter", "standard_cubic_meter", "standard_cubic_foot")
EXTRA_DIMENSIONS = (*_GAS_QUANTITIES, *PRESSURE_REFERENCES.values())

# Spellings that different industries read differently, and the spellings to choose from. A leading M is a
# thousand in US gas and steam practice and a million in SI; in an upper-case export it may be milli.
AMBIGUOUS_SPELLINGS = {
    "Mlb": "klb MMlb",
    "Mlbs": "klb MMlb",
    "MBtu": "kBtu MMBtu",
    "Mgal": "kgal MMgal",
    "Mbbl": "kbbl MMbbl",
    "Mscf": "kscf MMscf",
    "Mcf": "kscf MMscf",
    "Mm3": "mm3 m3",
    "ML": "mL megaliter",
    "Ml": "mL megaliter",
    "MG": "mg MMgal",
    "Mg": "mg tonne",
    "Mt": "tonne kg",
    "MV": "mV kV",
    "Cal": "cal kcal",
    "ton": "tonne short_ton long_ton",
    "tons": "tonne short_ton long_ton",
    "tph": "tonne/h short_ton/h",
    "tpd": "tonne/d short_ton/d",
    "barrel": "bbl USgal",
    "mil": "um mrad",
}
LOGARITHMIC_UNITS = ("dB", "dBm", "dBW", "dBV", "dBA", "Np", "pH")


def generate_spellings() -> Iterator[tuple[str, str]]:
    """Yield (spelling, Pint expression). A spelling such as `g` occurs once for each dimension it has."""
    for unit, (symbols, prefixes, names) in _METRIC_UNITS.items():
        for symbol_prefix, name_prefix in {
            "": "",
            **{prefix: _PREFIXES[prefix] for prefix in prefixes},
        }.items():
            spellings = [symbol_prefix + symbol for symbol in symbols.split()]
            spellings += [name_prefix + name + plural for name in names.split() for plural in ("", "s")]
            yield from ((spelling, name_prefix + unit) for spelling in spellings)
    yield from (("msec", "millisecond"), ("usec", "microsecond"), ("MT", "metric_ton"))
    for unit, text in _OTHER_UNITS.items():
        yield from ((spelling, unit) for spelling in text.split())
    for pressure in ("psi", "bar", "mbar", "Pa", "kPa", "MPa"):
        for suffix, reference in PRESSURE_REFERENCES.items():
            yield pressure + suffix, f"{pressure}*{reference}"
