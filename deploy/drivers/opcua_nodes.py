"""OPC UA node ids. A namespace is identified by its URI, since a server may renumber them on a restart."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from asyncua import ua

from ...plant.atomic_write import write_atomically
from ...plant.equipment import EquipmentFile
from ...plant.errors import format_unknown_name
from .tag_binding import Point

FIRST_MOVABLE_INDEX = 2  # The standard fixes index 0 as its own namespace, and 1 as the server's.
TWIN_NAMESPACE_PREFIX = "urn:bumpless:twin:"


def parse_node_id(file: EquipmentFile, point: Point) -> tuple[ua.NodeId, str | None]:
    """Return the node id, and its namespace URI if it is written with `nsu=`."""
    try:
        node = ua.NodeId.from_string(point.tag.node or "")
    except ua.UaError:
        node = None
    if node is None or getattr(node, "ServerIndex", None):
        examples = "nsu=urn:plc;s=Level or ns=2;s=Level"
        raise file.make_error(point.path, f"'{point.tag.node}' is no node id, such as {examples}")
    return node, getattr(node, "NamespaceUri", None)


def move_to_namespace(node: ua.NodeId, index: int) -> ua.NodeId:
    return ua.NodeId(node.Identifier, ua.Int16(index))


class NodeResolver:
    """Binds each `ns=` index to the URI at the first connection, and records it for later runs."""

    def __init__(self, file: EquipmentFile, points: list[Point], directory: Path) -> None:
        self._file, self._points = file, points
        parsed = {point.name: parse_node_id(file, point) for point in points}
        self._nodes = {name: node for name, (node, _) in parsed.items()}
        self._uris = {name: uri for name, (_, uri) in parsed.items() if uri is not None}
        url = urlsplit(file.url or "")
        digest = hashlib.sha256(f"{url.hostname} {url.port}".encode()).hexdigest()[:16]
        self._record_path = directory / f"{digest}.json"

    def resolve_nodes(self, namespaces: Sequence[str]) -> dict[str, ua.NodeId]:
        """Each point's node, given the server's namespace array. Raises InputError if a URI is absent."""
        if unbound := [point for point in self._points if point.name not in self._uris]:
            self._bind_indexes(unbound, namespaces)
        nodes = {}
        for point in self._points:
            uri = self._uris[point.name]
            uri = uri if uri in namespaces else unquote(uri)  # The standard escapes ; and % in `nsu=`.
            if uri not in namespaces:
                raise self._file.make_error(
                    point.path, f"on the server, {format_unknown_name('namespace', uri, namespaces)}"
                )
            nodes[point.name] = move_to_namespace(self._nodes[point.name], namespaces.index(uri))
        return nodes

    def format_canonical_id(self, name: str) -> str:
        """The `nsu=` spelling of a resolved point's node."""
        return f"nsu={self._uris[name]};{move_to_namespace(self._nodes[name], 0).to_string()}"

    def _bind_indexes(self, points: list[Point], namespaces: Sequence[str]) -> None:
        recorded = self._read_record()
        updated, uris = dict(recorded), {}
        for point in points:
            index = self._nodes[point.name].NamespaceIndex
            if not 0 <= index < len(namespaces):
                last = len(namespaces) - 1
                raise self._file.make_error(
                    point.path, f"the server has no ns={index}; its last is ns={last}"
                )
            uris[point.name] = uri = namespaces[index]
            if index < FIRST_MOVABLE_INDEX or uri.startswith(TWIN_NAMESPACE_PREFIX):
                continue
            # Following the recorded URI would be wrong if the file has been edited to the new numbering.
            if (previous := updated.setdefault(str(index), uri)) != uri:
                raise self._file.make_error(
                    point.path,
                    f"ns={index} is now {uri}, but was {previous} in an earlier run. Instead of ns={index}, "
                    f"write nsu={previous} or nsu={uri}, whichever is meant",
                )
        self._uris |= uris
        if updated != recorded:
            with suppress(OSError):  # A full state disk must not prevent control.
                write_atomically(self._record_path, json.dumps({"format": 1, "namespaces": updated}).encode())

    def _read_record(self) -> dict[str, str]:
        try:
            return dict(json.loads(self._record_path.read_bytes())["namespaces"])
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise self._file.make_error(
                ("url",), f"cannot read the recorded namespaces in {self._record_path} ({error}); use `nsu=`"
            ) from None
