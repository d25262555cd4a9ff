"""Modbus TCP and RTU.

pymodbus builds and frames the messages. Its client is not used: it retries writes, has no deadline for a
whole exchange, and accepts replies that belong to no request.
"""

import struct
import time
from collections.abc import Mapping

from pymodbus.constants import ExcCodes
from pymodbus.pdu import DefinePDU, ModbusPdu, unpack_bitstring

from ...plant.equipment import EquipmentFile
from ...plant.tags import BIT_TABLES
from ..safety.equipment_protocol import NoReplyError, RefusedError, UnreachableError
from .codec import RawValue
from .modbus_line import ModbusLine, SerialLine, TcpLine
from .modbus_registers import (
    MAX_READ_REGISTERS,
    MAX_WRITE_REGISTERS,
    RegisterBlock,
    build_layouts,
    plan_blocks,
)
from .tag_binding import Point
from .tag_equipment import CONNECT_TIMEOUT_S

READ_FUNCTION_CODES = {"coil": 1, "discrete_input": 2, "holding_register": 3, "input_register": 4}
# A twin's last input registers hold this signature, followed by its speed as a float64.
TWIN_SIGNATURE, TWIN_BLOCK = b"BUMPTWIN", RegisterBlock("input_register", 65528, 8, ())
_EXCEPTION_NAMES = {code.value: code.name.lower().replace("_", " ") for code in ExcCodes}
# Acknowledge, busy, and a gateway's "no path" and "no response": none implies an invalid request.
TRANSIENT_EXCEPTIONS = (0x05, 0x06, 0x0A, 0x0B)
BUSY_RETRY_INTERVAL_S = 0.1


class _ExceptionReply(Exception):
    """An exception reply that refuses the request."""


class _TransientExceptionReply(NoReplyError):
    """An exception reply that counts as a lost reply."""


class ModbusTransport:
    def __init__(self, file: EquipmentFile) -> None:
        self._file = file
        self._line: ModbusLine = TcpLine(file.host, file.port) if file.host else SerialLine(file)
        self._transaction_id = 0
        self._write_blocks: dict[tuple[str, ...], list[RegisterBlock]] = {}
        self.groups: list[str] = []

    def connect(self, points: list[Point]) -> dict[str, str]:
        file = self._file
        layouts = build_layouts(file, points)
        self._outputs = {layout.name: layout for layout in layouts if layout.point.is_written}
        inputs = [layout for layout in layouts if not layout.point.is_written]
        try:
            for layout in layouts:
                self._verify_block(plan_blocks([layout], 0, MAX_READ_REGISTERS)[0])
            self._read_blocks = plan_blocks(inputs, file.max_gap, MAX_READ_REGISTERS)
            if not all(
                map(self._is_readable, self._read_blocks)
            ):  # Some devices refuse the addresses between tags.
                self._read_blocks = plan_blocks(inputs, 0, MAX_READ_REGISTERS)
        except NoReplyError as error:
            key, endpoint = ("host", f"{file.host}:{file.port}") if file.host else ("serial", file.serial)
            message = f"no reply from device {file.device_id} at {endpoint}: {error}"
            raise UnreachableError(str(file.make_error((key,), message))) from None
        self._blocks = self._read_blocks + plan_blocks(self._outputs.values(), 0, MAX_WRITE_REGISTERS)
        self.groups = [block.label for block in self._blocks]
        return {}

    def read(self, timeout_s: float) -> dict[str, RawValue]:
        deadline, values = time.monotonic() + timeout_s, {}
        for block in self._read_blocks:
            try:
                data = self._read_block(block, deadline)
            except _ExceptionReply as error:
                raise self._build_refusal(block, error) from None
            for layout in block.layouts:
                values[layout.name] = layout.unpack_raw(data, block.start)
        return values

    def read_output(self, name: str, timeout_s: float) -> RawValue | None:
        (block,) = plan_blocks([self._outputs[name]], 0, MAX_READ_REGISTERS)
        try:
            return block.layouts[0].unpack_raw(
                self._read_block(block, time.monotonic() + timeout_s), block.start
            )
        except _ExceptionReply:
            return None

    def write(self, values: Mapping[str, RawValue], timeout_s: float) -> None:
        deadline, names = time.monotonic() + timeout_s, tuple(values)
        if names not in self._write_blocks:
            blocks = plan_blocks(map(self._outputs.__getitem__, names), 0, MAX_WRITE_REGISTERS)
            # The echo confirms the commands to the PLC, so it is sent with the last of them or later.
            self._write_blocks[names] = sorted(
                blocks, key=lambda block: max(names.index(layout.name) for layout in block.layouts)
            )
        for block in self._write_blocks[names]:
            data = b"".join([layout.pack_raw(values[layout.name]) for layout in block.layouts])
            words = struct.unpack(f">{block.size}H", data)
            if block.table == "coil":
                request = self._build_request(15, address=block.start, bits=list(map(bool, words)))
            else:
                request = self._build_request(16, address=block.start, registers=words)
            try:
                self._send_and_receive(request, request[:6], 0, deadline)
            except _ExceptionReply as error:
                raise self._build_refusal(block, error) from None

    def read_twin_speed(self) -> float | None:
        try:
            data = self._read_with_retries(TWIN_BLOCK)
        except (NoReplyError, _ExceptionReply):
            return None
        return float(struct.unpack(">d", data[8:])[0]) if data[:8] == TWIN_SIGNATURE else None

    def close(self) -> None:
        self._line.close()

    def _verify_block(self, block: RegisterBlock) -> None:
        try:
            self._read_with_retries(block)
        except _ExceptionReply as error:
            point = block.layouts[0].point
            hint = "; addresses count from 0, so a manual's 40001 is holding_register 0" * (
                block.start > 10000
            )
            raise self._file.make_error(
                point.path, f"the device refuses {point.tag.location}: {error}{hint}"
            ) from None

    def _is_readable(self, block: RegisterBlock) -> bool:
        try:
            return bool(self._read_with_retries(block))
        except _ExceptionReply:
            return False

    def _build_refusal(self, block: RegisterBlock, error: _ExceptionReply) -> RefusedError:
        index = next(
            index for index, planned in enumerate(self._blocks) if block.layouts[0] in planned.layouts
        )
        return RefusedError(index, f"{block.label}: {error}")

    def _read_with_retries(self, block: RegisterBlock) -> bytes:
        """Retry transient exceptions. Only for use before the first cycle."""
        deadline = time.monotonic() + CONNECT_TIMEOUT_S
        while time.monotonic() + 2 * BUSY_RETRY_INTERVAL_S < deadline:
            try:
                return self._read_block(block, deadline)
            except _TransientExceptionReply:
                time.sleep(BUSY_RETRY_INTERVAL_S)
        return self._read_block(block, time.monotonic() + CONNECT_TIMEOUT_S)

    def _read_block(self, block: RegisterBlock, deadline: float) -> bytes:
        """Return two bytes per address, for bit tables too."""
        is_bit_table = block.table in BIT_TABLES
        size = (block.size + 7) // 8 if is_bit_table else 2 * block.size
        request = self._build_request(READ_FUNCTION_CODES[block.table], address=block.start, count=block.size)
        data = self._send_and_receive(request, request[:2] + bytes([size]), size, deadline)
        return struct.pack(f">{8 * size}H", *unpack_bitstring(data)) if is_bit_table else data

    def _build_request(self, function: int, **fields: object) -> bytes:
        message: ModbusPdu = DefinePDU.pdu_table[function](True, self._file.device_id, **fields)  # type: ignore[arg-type]
        return message.to_bytes()

    def _send_and_receive(self, request: bytes, expected_prefix: bytes, size: int, deadline: float) -> bytes:
        """Return the `size` bytes of the reply that follow `expected_prefix`."""
        line = self._line
        self._transaction_id = line.framer.next_transaction_id(self._transaction_id)
        header_size, trailer_size = line.framing_sizes
        try:
            line.send_frame(line.framer.intern_encode(request, self._transaction_id), deadline)
            frame = line.receive_bytes(
                header_size + 3 + trailer_size, deadline
            )  # The size of an exception reply.
            is_exception = frame[header_size : header_size + 2] == bytes([request[0], request[1] | 0x80])
            if not is_exception:
                frame += line.receive_bytes(len(expected_prefix) + size - 3, deadline)
            reply = frame[header_size : len(frame) - trailer_size]
            # Re-encoding the frame checks the transaction id, the length and the CRC at once.
            is_well_framed = line.framer.intern_encode(reply, self._transaction_id) == frame
            if not is_well_framed or not (is_exception or reply.startswith(expected_prefix)):
                raise ConnectionError("the reply does not match the request")
        except OSError as error:
            line.reset()
            raise NoReplyError(error.strerror or str(error)) from None
        if is_exception:
            error_class = _TransientExceptionReply if reply[2] in TRANSIENT_EXCEPTIONS else _ExceptionReply
            raise error_class(f"Modbus exception {reply[2]} ({_EXCEPTION_NAMES.get(reply[2], 'unknown')})")
        return reply[len(expected_prefix) :]
