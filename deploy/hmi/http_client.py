"""The address file of a running loop's page, readable only by its owner, and the client that uses it."""

import json
import os
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, NamedTuple

from ...plant.errors import InputError
from .status_types import CommandReply, ServedStatus

FORMAT = 1
TIMEOUT_S = 30.0


class PageAddress(NamedTuple):
    port: int
    token: str
    run: str  # The name of the recording's directory.
    pid: int  # Of the page's process.

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def link(self) -> str:
        """The token is in the fragment, which a browser never sends to a server."""
        return f"{self.url}/#{self.token}"

    def get_path(self, stem: Path) -> Path:
        return stem.with_name(f"{stem.name}-{self.port}.json")

    def save_file(self, stem: Path) -> None:
        path = self.get_path(stem)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            json.dump({"format": FORMAT, **self._asdict()}, file)

    def fetch_status(self) -> ServedStatus | None:
        """None if there is no response, or if another run now serves the port."""
        with suppress(OSError, HTTPException, ValueError, AttributeError):
            status: ServedStatus = self._send_request("GET", "/status")
            return status if status.get("run") == self.run else None
        return None

    def send_command(self, command: str) -> CommandReply:
        headers = {"Authorization": f"Bearer {self.token}", "Origin": self.url, "User-Agent": "bumpless"}
        try:
            reply: CommandReply = self._send_request("POST", "/command", command.encode(), headers)
        except (OSError, HTTPException, ValueError) as error:
            return {"message": f"the loop did not answer ({error}); check its status"}
        return reply

    def _send_request(
        self, method: str, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> Any:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)) as connection:
            connection.request(method, path, body, headers or {})
            return json.load(connection.getresponse())


def find_running_page(stem: Path, port: int | None = None) -> PageAddress:
    """Query every address file, since a killed loop leaves a stale one."""
    running = []
    for path in sorted(stem.parent.glob(f"{stem.name}-{port or '*'}.json")):
        with suppress(FileNotFoundError, ValueError, LookupError):
            saved = json.loads(path.read_bytes())
            address = PageAddress(*(saved[key] for key in PageAddress._fields))
            if saved["format"] == FORMAT and address.fetch_status():
                running.append(address)
    if not running:
        raise InputError(
            f"no `bumpless deploy --page` is running on this equipment "
            f"with the state directory {stem.parent.parent}"
        )
    if len(running) > 1:
        ports = ", ".join(str(page.port) for page in running)
        raise InputError(f"several loops are running on this equipment; choose with --page-port: {ports}")
    return running[0]
