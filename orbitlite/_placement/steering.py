"""Makes Linux choose, by a new connection's source address, which listener of a port gets it.

Sockets that listen on one port with `SO_REUSEPORT` form a group, in the order in which they began
to listen. A classic BPF program can pick the member for each new connection. That needs no
privileges, and costs established connections nothing. See `SO_ATTACH_REUSEPORT_CBPF` in socket(7).
"""

import ctypes
import errno
import ipaddress
import socket
import struct
import sys
from collections.abc import Sequence

from orbitlite._placement.hosts import Network

# Always goes to the first listener, so that a process can play the stranger to test its own port.
PROBE_ADDRESS = ipaddress.IPv4Address("127.255.255.254")

_SO_ATTACH_REUSEPORT_CBPF = 51
_MAX_INSTRUCTIONS = 4096
_FIRST, _SECOND = 0, 1

# Opcodes and offsets from <linux/filter.h>.
_LOAD_WORD, _LOAD_BYTE, _LOAD_SLOT, _STORE_SLOT = 0x20, 0x30, 0x60, 0x02
_AND, _JUMP, _JUMP_IF_EQUAL, _RETURN = 0x54, 0x05, 0x15, 0x06
_IP_HEADER = 2**32 - 0x100000
_SOURCE_OFFSETS = {4: [12], 6: [8, 12, 16, 20]}  # Of the source address's 32-bit words.

_Instruction = tuple[int, int, int, int]  # Opcode, steps to skip if true and if false, constant.


def steer(listener: socket.socket, networks: Sequence[Network]) -> None:
    """Routes connections from `networks` to the port's second listener, and others to `listener`.

    Until a second socket listens, `listener` gets them all. A later call replaces the rule at once.

    Raises:
        OSError: If the system cannot do it, or not for so many networks.
    """
    if sys.platform != "linux":
        raise OSError(errno.ENOTSUP, f"that needs Linux, and this is {sys.platform}")
    ipv4, ipv6 = (_match_source(version, networks) for version in (4, 6))
    program = [
        (_LOAD_BYTE, 0, 0, _IP_HEADER),
        (_AND, 0, 0, 0xF0),
        (_JUMP_IF_EQUAL, 1, 0, 4 << 4),
        (_JUMP, 0, 0, len(ipv4)),
        *ipv4,
        *ipv6,
    ]
    if len(program) > _MAX_INSTRUCTIONS:
        raise OSError(errno.ENOMEM, f"{len(networks)} separate addresses are too many")
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    sock_fprog = struct.pack("HP", len(program), ctypes.addressof(code))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, sock_fprog)


def _match_source(version: int, networks: Sequence[Network]) -> list[_Instruction]:
    """Returns BPF code for IP `version` that sends only `networks` to a port's second listener."""
    program = []
    for slot, offset in enumerate(_SOURCE_OFFSETS[version]):
        program += [(_LOAD_WORD, 0, 0, _IP_HEADER + offset), (_STORE_SLOT, 0, 0, slot)]
    rules = [(ipaddress.ip_network(PROBE_ADDRESS), _FIRST), *((net, _SECOND) for net in networks)]
    for network, listener in rules:
        if network.version == version:
            program += _return_if_in(network, listener)
    return [*program, (_RETURN, 0, 0, _FIRST)]


def _return_if_in(network: Network, listener: int) -> list[_Instruction]:
    """Returns BPF code that picks `listener` if the source is in `network`, else falls through."""
    words, masks = (
        [word for (word,) in struct.iter_unpack("!I", address.packed)]
        for address in (network.network_address, network.netmask)
    )
    rule = [(_RETURN, 0, 0, listener)]
    for slot, (word, mask) in enumerate(zip(words, masks, strict=True)):
        masking = [] if mask == 0xFFFFFFFF else [(_AND, 0, 0, mask)]
        rule = [(_LOAD_SLOT, 0, 0, slot), *masking, (_JUMP_IF_EQUAL, 0, len(rule), word), *rule]
    return rule
