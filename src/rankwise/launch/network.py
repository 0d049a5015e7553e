"""This machine's addresses and interfaces. Nothing here sends a packet."""

import contextlib
import fcntl
import ipaddress
import socket
import struct
import sys

LOOPBACK = "127.0.0.1"

_SIOCGIFADDR = 0x8915


def address_towards(host: str) -> str:
    """The address by which that host would know this machine."""
    family, _, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def listen(address: str, port: int = 0) -> socket.socket:
    family = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0][0]
    return socket.create_server((address, port), family=family, backlog=1024)


def can_listen(address: str, port: int) -> bool:
    try:
        listen(address, port).close()
    except OSError:
        return False
    return True


def interface_of(address: str) -> str | None:
    if is_loopback(address):
        return "lo" if sys.platform == "linux" else "lo0"
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None
