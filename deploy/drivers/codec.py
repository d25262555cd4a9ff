"""Converts between a value in engineering units and a tag's raw value."""

import math
import struct

import numpy as np

from ...plant.parsing.field_types import compute_width
from ...plant.tags import DATA_TYPES, Tag
from ...plant.units import get_conversion

RawValue = float | int | bool

# How far a measurement may lie outside `raw`, as fractions of its width. NAMUR NE 43 puts measurements within
# 3.8 to 20.5 mA (-1.25% and +3.1%), and failure signals beyond 3.6 and 21 mA (-2.5% and +6.25%).
UNDERRANGE, OVERRANGE = 0.02, 0.05


class TagCodec:
    def __init__(self, tag: Tag, type_name: str, unit: str = "") -> None:
        """Raises ValueError if the tag's unit cannot be converted to `unit`."""
        self.type_name = type_name
        self.is_integer = not type_name.startswith("float")
        self.is_bit = tag.is_bit or type_name == "bool"
        self._bit = tag.bit
        self._format = struct.Struct(">" + DATA_TYPES[type_name][0])
        self.gain, self.offset = get_conversion(tag.unit, unit)
        if tag.raw and tag.scaled:
            slope = (tag.scaled[1] - tag.scaled[0]) / (tag.raw[1] - tag.raw[0])
            self.offset += self.gain * (tag.scaled[0] - slope * tag.raw[0])
            self.gain *= slope
        # Subnormals decode to NaN: no instrument sends one, but swapping a round number's words gives one.
        self._min_normal = 0.0 if self.is_integer else float(np.finfo(type_name).smallest_normal)
        low, high = (0, 1) if self.is_bit else _get_type_range(type_name)
        self.valid_raw = (-math.inf, math.inf)
        if tag.raw and not self.is_bit:
            # Outside `raw`, the ends of an integer type are an input card's codes for a broken wire.
            first = min(
                tag.raw[0], max(tag.raw[0] - UNDERRANGE * compute_width(tag.raw), low + self.is_integer)
            )
            last = max(
                tag.raw[1], min(tag.raw[1] + OVERRANGE * compute_width(tag.raw), high - self.is_integer)
            )
            self.valid_raw = (math.ceil(first), math.floor(last)) if self.is_integer else (first, last)
        ends = [min(max(end, low), high) * self.gain + self.offset for end in tag.raw or (low, high)]
        self.span = min(ends), max(ends)  # The values that both `raw` and the type can hold.

    @property
    def resolution(self) -> float:
        return abs(self.gain) * self.is_integer

    def decode_raw(self, raw: RawValue | None) -> float:
        if raw is None or 0 < abs(raw) < self._min_normal or not abs(raw) < 1e30:
            return math.nan
        return (raw if self._bit is None else int(raw) >> self._bit & 1) * self.gain + self.offset

    def decode_reading(self, raw: RawValue | None) -> float:
        """As `decode_raw`, but a value outside `valid_raw` is a failure code and gives NaN."""
        return (
            self.decode_raw(raw)
            if raw is not None and self.valid_raw[0] <= raw <= self.valid_raw[1]
            else math.nan
        )

    def encode_value(self, value: float) -> RawValue:
        """Raises ValueError if the raw value overflows the type; it never wraps around."""
        raw = (value - self.offset) / self.gain
        try:
            if not math.isfinite(raw):
                raise OverflowError
            stored: RawValue = self._format.unpack(self._format.pack(round(raw) if self.is_integer else raw))[
                0
            ]
        except (struct.error, OverflowError):
            raise ValueError(
                f"{value:g} is {raw:g} in the tag, which a {self.type_name} cannot hold"
            ) from None
        return stored if self.is_integer or abs(stored) >= self._min_normal else 0.0

    def quantize_value(self, value: float, low: float, high: float) -> float:
        """Round `value` to the tag's resolution, and move it one step inward if that leaves [low, high]."""
        raw = self.encode_value(value)
        stored = self.decode_raw(raw)
        if low <= stored <= high:
            return stored
        direction = math.copysign(1, (low - stored) * self.gain)
        if self.is_integer:
            return self.decode_raw(raw + direction)
        scalar_type = np.dtype(self.type_name).type
        return self.decode_raw(float(np.nextafter(scalar_type(raw), scalar_type(direction * math.inf))))


def _get_type_range(type_name: str) -> tuple[float, float]:
    if type_name.startswith("float"):
        return -1e29, 1e29
    limits = np.iinfo(type_name)
    return limits.min, limits.max
