"""Stored wiring-check results. A fault blocks engaging until one of its tags changes or a check passes."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice, product
from pathlib import Path
from typing import Any, TypedDict

from ...plant.atomic_write import write_atomically
from ..control.signal_spec import SignalSpec
from ..drivers.tag_binding import Point, bind_tags
from ..runtime.identity import compute_digest
from ..runtime.trip_latch import Installation
from .wiring_faults import WiringFault

FORMAT = 2
Fingerprints = dict[str, str]  # By point name.
_CHECKED_ROLES = ("sensor", "setpoint", "command", "readback", "feedback")
# The tag keys whose digest is the file name of a format-1 record.
_FORMAT_1_KEYS = {
    *("input_register", "holding_register", "coil", "discrete_input", "node", "bit", "type", "order"),
    *("raw", "scaled", "unit", "readback", "feedback", "shed", "tolerance", "within"),
}
_MAX_SHED_VARIANTS = 4096


class _StoredFault(TypedDict):
    text: str
    tags: Fingerprints  # Of the tags that may be at fault.


class _StoredCheck(TypedDict):
    tags: Fingerprints
    faults: list[_StoredFault]


class WiringRecord:
    """Reads and writes the wiring-*.json files of one device.

    A file holds the device's `endpoints`, the fingerprints of the checked `tags`, and the `faults`.
    """

    def __init__(self, installation: Installation, interface: SignalSpec) -> None:
        self._installation, self._interface = installation, interface

    def save_result(self, wiring_faults: Sequence[WiringFault]) -> None:
        """Store a check's faults. An inconclusive check leaves the records unchanged."""
        tags = self._compute_fingerprints()
        faults = [
            _serialize_fault(wiring_fault, tags)
            for wiring_fault in wiring_faults
            if wiring_fault.kind != "unproven"
        ]
        if wiring_faults and not faults:
            return
        records, path = self._load_records(tags), self._get_path(tags)
        if faults:  # Keep earlier faults, because this check may have stopped before it reached them.
            # A damaged record's fault has no tags.
            superseded_tags = [fault["tags"] for fault in faults] + [{}]
            earlier_faults = records[path]["faults"] if path in records else []
            faults += [fault for fault in earlier_faults if fault["tags"] not in superseded_tags]
        try:
            self._write_record(path, tags, faults)
        except OSError:
            if faults:
                path.touch()  # An empty record blocks engaging, and can be created on a full disk.
            raise
        for other_path, record in records.items():
            remaining = [fault for fault in record["faults"] if not _is_unresolved(fault, tags)]
            if not wiring_faults and other_path != path and remaining != record["faults"]:
                if remaining:
                    self._write_record(other_path, record["tags"], remaining)
                else:
                    other_path.unlink()

    def list_fault_messages(self) -> list[str] | None:
        """Return the messages of the unresolved faults, or None if these tags were never checked."""
        if not self._installation.identity.file.actuators:
            return None
        tags = self._compute_fingerprints()
        records = self._load_records(tags).values()
        texts = [
            fault["text"] for record in records for fault in record["faults"] if _is_unresolved(fault, tags)
        ]
        has_passed = any(record["tags"] == tags and not record["faults"] for record in records)
        return list(dict.fromkeys(texts)) if texts or has_passed else None

    def list_blocking_paths(self) -> list[Path]:
        tags = self._compute_fingerprints()
        records = self._load_records(tags).items()
        return [
            path for path, record in records if any(_is_unresolved(fault, tags) for fault in record["faults"])
        ]

    def _compute_fingerprints(self) -> Fingerprints:
        points = bind_tags(self._installation.identity.file, self._interface)
        return {
            point.name: self._compute_fingerprint(point) for point in points if point.role in _CHECKED_ROLES
        }

    def _compute_fingerprint(self, point: Point) -> str:
        """Describe the address, encoding and scaling: exactly what determines the value read or written."""
        tag, codec = point.tag, point.codec
        address = self._installation.identity.list_addresses(tag)[0]
        encoding = ""
        if tag.node is None and not tag.is_bit:
            byte_swap = tag.order in ("badc", "dcba")  # One register has no word order.
            encoding = f"{codec.type_name} {byte_swap if codec.type_name.endswith('16') else tag.order}"
        offset = round(codec.offset, 9) or 0.0  # Never -0.
        return f"{address} bit {tag.bit} {encoding} gain {codec.gain:.6g} offset {offset:.6g}"

    def _get_path(self, tags: Fingerprints) -> Path:
        return (
            self._installation.directory / f"wiring-{compute_digest(json.dumps(tags, sort_keys=True))}.json"
        )

    def _write_record(
        self, path: Path, tags: Fingerprints, faults: list[_StoredFault], time: str | None = None
    ) -> None:
        record = {
            "format": FORMAT,
            "time": time or datetime.now(UTC).isoformat(timespec="seconds"),
            "endpoints": self._installation.identity.endpoints,
            "mistakes": [fault["text"] for fault in faults],
        }
        write_atomically(path, json.dumps(record | {"tags": tags, "faults": faults}).encode())

    def _load_records(self, tags: Fingerprints) -> dict[Path, _StoredCheck]:
        """Load this device's records, and migrate a format-1 record that matches `tags`."""
        installation = self._installation
        records: dict[Path, _StoredCheck] = {}
        directories, endpoints = installation.list_directories(), set(installation.identity.endpoints)
        for path in sorted(installation.directory.parent.glob("*/wiring-*.json")):
            try:
                saved = json.loads(path.read_bytes())
                if saved["format"] != 1:
                    faults: list[_StoredFault] = [
                        {"text": fault["text"], "tags": dict(fault["tags"])} for fault in saved["faults"]
                    ]
                    if endpoints.intersection(saved["endpoints"]):
                        records[path] = {"tags": saved["tags"], "faults": faults}
                elif path.parent in directories and path.name in self._list_format_1_names():
                    faults = [self._migrate_fault(text, tags) for text in saved["mistakes"]]
                    records[path] = {"tags": tags, "faults": faults}
                    with suppress(OSError):
                        self._write_record(path, tags, faults, saved.get("time"))
            except (OSError, ValueError, LookupError, TypeError):
                names = self._get_path(tags).name, next(self._list_format_1_names())
                if path.parent in directories and path.name in names:
                    records[path] = {"tags": tags, "faults": [{"text": "its record is damaged", "tags": {}}]}
        return records

    def _list_format_1_names(self) -> Iterator[str]:
        """Yield candidate file names: for the current tags, then for other values of `shed`.

        The format-1 digest included `shed`, although it does not affect the wiring.
        """
        dump = self._installation.identity.file.model_dump(mode="json", include={"sensors", "actuators"})
        declared = {
            section: {name: _select_format_1_keys(tag) for name, tag in tags.items()}
            for section, tags in dump.items()
        }
        outputs = declared["actuators"]
        choices = [
            (output["shed"], "hold", "local", 0.0, *self._interface.actuators[name].range)
            for name, output in outputs.items()
        ]
        for sheds in islice(product(*choices), _MAX_SHED_VARIANTS):
            for output, shed in zip(outputs.values(), sheds, strict=True):
                output["shed"] = shed
            yield f"wiring-{compute_digest(json.dumps(declared, sort_keys=True))}.json"

    def _migrate_fault(self, text: str, tags: Fingerprints) -> _StoredFault:
        """Recover the affected tags from a format-1 message, which is all that format 1 stores."""
        match = re.search(r"(?:sign|scaling|unit|tags) of ([^:]+)", text)
        words = re.findall(r"\w+", match[1] if match else text)
        roles = (
            *WiringFault._field_defaults["roles"],
            *(role for role in _CHECKED_ROLES if f"{role} of" in text),
        )
        return _serialize_fault(WiringFault("suspect", words, text, roles), tags)


def _serialize_fault(wiring_fault: WiringFault, tags: Fingerprints) -> _StoredFault:
    names = [f"{role}.{signal}" for signal in wiring_fault.signals for role in wiring_fault.roles]
    faulty_tags = {name: tags[name] for name in names if name in tags}
    # A derived signal has no tag of its own.
    sensor_tags = {name: fingerprint for name, fingerprint in tags.items() if name.startswith("sensor.")}
    return {"text": wiring_fault.text, "tags": faulty_tags or sensor_tags}


def _is_unresolved(fault: _StoredFault, tags: Fingerprints) -> bool:
    """Return whether all of the fault's tags are unchanged. Renaming a signal does not change its tag."""
    return all(
        tags[name] == fingerprint if name in tags else fingerprint in tags.values()
        for name, fingerprint in fault["tags"].items()
    )


def _select_format_1_keys(tag: Any) -> Any:
    if not isinstance(tag, dict):
        return tag
    return {key: _select_format_1_keys(value) for key, value in tag.items() if key in _FORMAT_1_KEYS}
