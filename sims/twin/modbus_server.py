"""Serves the twin's tags over Modbus TCP or RTU, with injected communication faults."""

import asyncio
import math
import struct
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from pymodbus.constants import ExcCodes
from pymodbus.framer import FramerRTU, FramerSocket
from pymodbus.framer.base import FramerBase
from pymodbus.pdu import DefinePDU, PDUexception

from ...deploy.drivers.modbus import READ_FUNCTION_CODES, TWIN_BLOCK, TWIN_SIGNATURE
from ...deploy.drivers.modbus_line import open_serial
from ...deploy.drivers.modbus_registers import RegisterLayout, build_layouts
from ...plant.tags import BIT_TABLES
from .server_protocol import ServerOptions
from .twin import Twin

_TABLE_BY_FUNCTION = {function: table for table, function in READ_FUNCTION_CODES.items()}
_TABLE_BY_FUNCTION |= {5: "coil", 15: "coil", 6: "holding_register", 16: "holding_register"}
# The codes that an analogue input card reports for an open circuit.
_OPEN_CIRCUIT_CODES = {
    "int16": 0x7FFF,
    "uint16": 0xFFFF,
    "int32": 0x7FFFFFFF,
    "uint32": 0xFFFFFFFF,
    "bool": 0,
}


class ModbusServer:
    def __init__(self, twin: Twin, options: ServerOptions) -> None:
        self._twin, self._options = twin, options
        # Commands sort last, so a command that is its own readback returns the written value.
        layouts = build_layouts(twin.file, list(twin.points.values()))
        self._layouts = sorted(layouts, key=lambda layout: layout.point.is_written)
        self._writers: set[asyncio.StreamWriter] = set()

    @asynccontextmanager
    async def serve_tags(self) -> AsyncIterator[None]:
        file = self._twin.file
        if not self._options.serial_port:
            async with await asyncio.start_server(self._handle_connection, file.host, file.port):
                try:
                    yield
                finally:
                    self.close_connections()
            return
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
        with open_serial(file, self._options.serial_port) as port:
            pipe, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), port)
            task = asyncio.create_task(self._serve_requests(FramerRTU(True, None), reader, port.write))
            try:
                yield
            finally:
                task.cancel()
                pipe.close()

    def close_connections(self) -> None:
        for writer in self._writers:
            writer.transport.abort()

    async def _handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers.add(writer)
        with suppress(OSError, asyncio.CancelledError):
            await self._serve_requests(FramerSocket(True, None), reader, writer.write)
        self._writers.discard(writer)
        writer.close()

    async def _serve_requests(
        self, framer: FramerBase, reader: asyncio.StreamReader, send: Callable[[bytes], object]
    ) -> None:
        buffer = b""
        while data := await reader.read(4096):
            buffer = (buffer + data)[-4096:]
            while (decoded := framer.intern_decode(buffer))[0]:
                frame_length, device, transaction, message = decoded
                buffer = buffer[frame_length:]
                self._options.sync_twin()
                if message and device == self._twin.file.device_id and not self._twin.get_fault("dead"):
                    await self._send_reply(framer, message, transaction, send)

    async def _send_reply(
        self, framer: FramerBase, message: bytes, transaction: int, send: Callable[[bytes], object]
    ) -> None:
        fault, period_s = self._twin.pop_reply_fault(), self._twin.interface.period / self._options.speed
        reply = (
            _encode_exception(message, ExcCodes.DEVICE_BUSY)
            if fault == "busy"
            else await self._execute_request(message)
        )
        if fault in ("wrong_id", "zero_id") and self._options.serial_port:
            reply = bytes([0 if fault == "zero_id" else reply[0] ^ 1]) + reply[1:]
        frame = framer.intern_encode(
            reply, {"wrong_id": transaction ^ 0x100, "zero_id": 0}.get(fault, transaction)
        )
        if fault == "late":
            await asyncio.sleep(0.6 * period_s)
        if fault == "drip":
            for index in range(len(frame)):
                await asyncio.sleep(0.9 * period_s / len(frame))
                send(frame[index : index + 1])
        elif fault != "drop":
            send(frame[:-2] if fault == "short" else frame)

    async def _execute_request(self, message: bytes) -> bytes:
        if message[1] not in _TABLE_BY_FUNCTION:
            return _encode_exception(message, ExcCodes.ILLEGAL_FUNCTION)
        request_class = DefinePDU.pdu_table[message[1]]
        request = request_class(True, message[0])
        if len(message) != request_class.calculatePduSize(True, message) or request.from_bytes(message):
            return _encode_exception(message, ExcCodes.ILLEGAL_VALUE)
        if request.address + request.count > 65536:
            return _encode_exception(message, ExcCodes.ILLEGAL_ADDRESS)
        return (await request.build_response(self._read_values, self._write_values)).to_bytes()

    def _find_overlapping_layouts(self, table: str, start: int, count: int) -> list[RegisterLayout]:
        return [
            layout
            for layout in self._layouts
            if layout.table == table and start < layout.end and layout.start < start + count
        ]

    def _read_words(self, table: str, start: int, count: int) -> list[int]:
        """Addresses that no tag uses read as zero."""
        words = dict.fromkeys(range(start - 4, start + count + 4), 0)
        if (table, start, count) == TWIN_BLOCK[:3]:
            return list(struct.unpack(">8H", TWIN_SIGNATURE + struct.pack(">d", self._options.speed)))
        for layout in self._find_overlapping_layouts(table, start, count):
            raw = self._twin.tags[layout.name]
            data = layout.pack_raw(
                _OPEN_CIRCUIT_CODES.get(layout.point.codec.type_name, math.nan) if raw is None else raw
            )
            for address, word in enumerate(struct.unpack(f">{layout.size}H", data), layout.start):
                words[address] = word | words[address] * (layout.point.tag.bit is not None)
        return [words[address] for address in range(start, start + count)]

    async def _read_values(
        self, device: int, function: int, start: int, count: int
    ) -> list[int] | list[bool]:
        words = self._read_words(_TABLE_BY_FUNCTION[function], start, count)
        return list(map(bool, words)) if _TABLE_BY_FUNCTION[function] in BIT_TABLES else words

    async def _write_values(self, device: int, function: int, start: int, values: object) -> ExcCodes | None:
        table, words = _TABLE_BY_FUNCTION[function], list(values)  # type: ignore[call-overload]
        layouts = self._find_overlapping_layouts(table, start, len(words))
        layouts = [layout for layout in layouts if layout.point.is_written or layout.point.role == "setpoint"]
        # Reject a write that covers part of a tag, or an address that is not writable.
        covered = {address for layout in layouts for address in range(layout.start, layout.end)}
        if covered != set(range(start, start + len(words))):
            return ExcCodes.ILLEGAL_ADDRESS
        data = struct.pack(f">{len(words)}H", *words)
        refused = self._twin.write_tags({layout.name: layout.unpack_raw(data, start) for layout in layouts})
        return ExcCodes.DEVICE_FAILURE if refused else None


def _encode_exception(request: bytes, code: ExcCodes) -> bytes:
    return PDUexception(request[0], request[1], code).to_bytes()
