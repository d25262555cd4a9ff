"""The identity of a device that is reached by host and port."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address

from .driver import DeviceIdentity


def identify_network_device(
    host: str, port: int | None, key_suffix: str = "", alias_suffixes: Sequence[str] = ("",)
) -> DeviceIdentity:
    """`key_suffix` ends this file's directory key, and one of `alias_suffixes` ends any other file's."""
    endpoints = [f"{alias} {port}" for alias in _list_host_aliases(host)]
    with suppress(OSError, UnicodeError):
        host = socket.gethostbyname(host)
    alias_keys = [endpoint + suffix for endpoint in endpoints for suffix in alias_suffixes]
    return DeviceIdentity(endpoints, f"{host} {port}{key_suffix}", alias_keys)


def _list_host_aliases(host: str) -> list[str]:
    """The name still matches if DNS is down or the address changes; an address matches another name."""
    aliases = {host.lower().rstrip(".")}
    with suppress(OSError, UnicodeError):
        for *_, socket_address in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM):
            address = ip_address(socket_address[0])
            address = getattr(address, "ipv4_mapped", None) or address
            is_local = address.is_unspecified or (address.version == 6 and address.is_loopback)
            aliases.add("127.0.0.1" if is_local else str(address))
    return sorted(aliases)
