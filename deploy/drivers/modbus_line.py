"""Sends and receives Modbus frames over TCP or a serial port. Deadlines are `time.monotonic` values."""

import socket
import time
from typing import Protocol

import serial
from pymodbus.framer import FramerRTU, FramerSocket
from pymodbus.framer.base import FramerBase

from ...plant.equipment import EquipmentFile


class ModbusLine(Protocol):
    """Its methods raise OSError, which includes TimeoutError."""

    framer: FramerBase
    framing_sizes: tuple[int, int]  # Bytes of framing before and after a message.

    def send_frame(self, frame: bytes, deadline: float) -> None: ...

    def receive_bytes(self, size: int, deadline: float) -> bytes: ...

    def reset(self) -> None:
        """Prevent a late reply from being read as the next one."""

    def close(self) -> None: ...


def _get_remaining_time(deadline: float) -> float:
    if (remaining_s := deadline - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    return remaining_s


class TcpLine:
    framing_sizes = (6, 0)

    def __init__(self, host: str, port: int) -> None:
        self.framer: FramerBase = FramerSocket(False, None)
        self._address = host, port
        self._socket: socket.socket | None = None

    def send_frame(self, frame: bytes, deadline: float) -> None:
        if self._socket is None:
            self._socket = socket.create_connection(self._address, _get_remaining_time(deadline))
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            self._address = self._socket.getpeername()[:2]  # A repeated DNS lookup would have no deadline.
        self._socket.settimeout(_get_remaining_time(deadline))
        self._socket.sendall(frame)

    def receive_bytes(self, size: int, deadline: float) -> bytes:
        assert self._socket
        data = b""
        while len(data) < size:
            self._socket.settimeout(_get_remaining_time(deadline))
            if not (chunk := self._socket.recv(size - len(data))):
                raise ConnectionError("the connection was closed")
            data += chunk
        return data

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    reset = close


def open_serial(file: EquipmentFile, port: str) -> serial.Serial:
    """Open `port` in non-blocking mode."""
    framing = {"baudrate": file.baudrate, "parity": file.parity[0].upper(), "stopbits": file.stop_bits}
    try:
        return serial.Serial(port, timeout=0, write_timeout=0, exclusive=True, **framing)
    except Exception as error:  # Unsupported settings raise platform-specific errors.
        raise serial.SerialException(f"cannot open {port}: {error}") from None


class SerialLine:
    framing_sizes = (0, 2)

    def __init__(self, file: EquipmentFile) -> None:
        self.framer: FramerBase = FramerRTU(False, None)
        self._file = file
        self._port: serial.Serial | None = None
        self._frame_gap_s = max(3.5 * 11 / file.baudrate, 0.00175)  # 3.5 characters, per the standard.
        self._last_receive_time = 0.0

    def send_frame(self, frame: bytes, deadline: float) -> None:
        try:
            if self._port is None:
                self._port = open_serial(self._file, self._file.serial or "")
            # RTU has no transaction id, so only silence shows that a late reply is over.
            while True:
                time.sleep(
                    min(
                        max(self._last_receive_time + self._frame_gap_s - time.monotonic(), 0),
                        _get_remaining_time(deadline),
                    )
                )
                if not self._port.read(4096):
                    break
                self._last_receive_time = time.monotonic()
            _get_remaining_time(deadline)
            self._port.write(frame)
        except serial.SerialException:
            self.close()  # An adapter that was unplugged must be reopened.
            raise

    def receive_bytes(self, size: int, deadline: float) -> bytes:
        assert self._port
        data = self._port.read(size)
        while len(data) < size:
            # Polled, because setting the port's timeout reconfigures the whole port.
            time.sleep(min(self._frame_gap_s / 4, _get_remaining_time(deadline)))
            data += self._port.read(size - len(data))
        _get_remaining_time(deadline)  # After a stall, a buffered reply may be of any age.
        self._last_receive_time = time.monotonic()
        return bytes(data)

    def reset(self) -> None:
        self._last_receive_time = time.monotonic()

    def close(self) -> None:
        if self._port:
            self._port.close()
        self._port = None
