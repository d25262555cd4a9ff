"""The register layout of each tag, and the batching of tags into requests."""

import struct
from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

from ...plant.equipment import EquipmentFile
from ...plant.tags import BIT_TABLES, DATA_TYPES
from .codec import RawValue
from .tag_binding import Point

MAX_READ_REGISTERS, MAX_WRITE_REGISTERS = 125, 123


class RegisterLayout:
    """One tag's address range and byte order. A coil is treated as a register that holds 0 or 1."""

    def __init__(self, point: Point) -> None:
        self.point, self.name = point, point.name
        self.table, self.start = point.tag.address_space, point.tag.address
        self._format = struct.Struct(">" + DATA_TYPES[point.codec.type_name][0].replace("?", "H"))
        self.size = self._format.size // 2
        self.end = self.start + self.size
        order = point.tag.order
        words = range(self.size)[:: -1 if order in ("cdab", "dcba") else 1]
        byte_offsets = (1, 0) if order in ("badc", "dcba") and self.table not in BIT_TABLES else (0, 1)
        # Each permutation is its own inverse, so it serves for packing and unpacking.
        self._byte_permutation = [2 * word + byte_offset for word in words for byte_offset in byte_offsets]

    def pack_raw(self, raw: RawValue) -> bytes:
        return bytes(map(self._format.pack(raw).__getitem__, self._byte_permutation))

    def unpack_raw(self, data: bytes | bytearray, start_address: int) -> RawValue:
        """`data` holds consecutive registers, beginning at `start_address`."""
        offset = 2 * (self.start - start_address)
        raw: RawValue = self._format.unpack(
            bytes([data[offset + index] for index in self._byte_permutation])
        )[0]
        return raw


class RegisterBlock(NamedTuple):
    """The consecutive addresses of one request."""

    table: str
    start: int
    size: int
    layouts: tuple[RegisterLayout, ...]

    @property
    def label(self) -> str:
        return ", ".join(layout.name for layout in self.layouts)


def build_layouts(file: EquipmentFile, points: list[Point]) -> list[RegisterLayout]:
    """Raises InputError if tags overlap."""
    layouts = [RegisterLayout(point) for point in points]
    for layout in layouts:
        if layout.end > 65536:
            raise file.make_error(layout.point.path, "runs past the last address, 65535")
    for first_layout, second_layout in combinations(layouts, 2):
        if (
            first_layout.table != second_layout.table
            or first_layout.end <= second_layout.start
            or second_layout.end <= first_layout.start
        ):
            continue
        first, second = first_layout.point, second_layout.point
        is_same_range = (first_layout.start, first_layout.end) == (second_layout.start, second_layout.end)
        is_own_readback = (first.role, second.role, first.signal) == ("command", "readback", second.signal)
        if is_own_readback and file.watchdog:
            raise file.make_error(second.path, "is the command's own register, not what the PLC is applying")
        # Tags of different roles may read one address, such as a sensor that is also a feedback.
        is_duplicate = first.role == second.role and first.tag.bit == second.tag.bit
        if (
            not is_same_range
            or is_duplicate
            or ((first.is_written or second.is_written) and not is_own_readback)
        ):
            occupied = f"{first_layout.table} {first_layout.start}" + (
                f" to {first_layout.end - 1}" if first_layout.size > 1 else ""
            )
            raise file.make_error(second.path, f"overlaps {'.'.join(map(str, first.path))}, at {occupied}")
    return layouts


def plan_blocks(layouts: Iterable[RegisterLayout], max_gap: int, max_size: int) -> list[RegisterBlock]:
    """Merge `layouts` into blocks of up to `max_size` registers, across gaps of up to `max_gap`."""
    blocks: list[RegisterBlock] = []
    for layout in sorted(layouts, key=lambda entry: (entry.table, entry.start)):
        last = blocks[-1] if blocks else None
        if (
            last
            and last.table == layout.table
            and layout.start - (last.start + last.size) <= max_gap
            and layout.end - last.start <= max_size
        ):
            size = max(last.size, layout.end - last.start)
            blocks[-1] = RegisterBlock(last.table, last.start, size, (*last.layouts, layout))
        else:
            blocks.append(RegisterBlock(layout.table, layout.start, layout.size, (layout,)))
    return blocks
