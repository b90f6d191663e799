"""The hosts that may connect to a task, as networks of IP addresses."""

import contextlib
import ipaddress
import re
import socket
from collections.abc import Iterable
from typing import Any

from orbitlite._base.checks import require

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

EVERYONE = "*"

_LOOPBACK = ("127.0.0.0/8", "::1")
# The last label is no number, so that a mistyped address does not pass for a name.
_HOST_NAME = re.compile(r"(?:[\w-]{1,63}\.)*(?!\d+\.?$)[\w-]{1,63}\.?", re.ASCII)


def check_allow_hosts(allow_hosts: Any) -> None:
    remedy = "Use a list, such as ['10.0.0.0/16', 'node7'], or ['*'] for everyone"
    require("allow_hosts", allow_hosts, isinstance(allow_hosts, list | tuple | None), remedy)
    remedy = (
        "Use an IP address, a network such as '10.0.0.0/16', a host name without a port, or '*' "
        "for everyone"
    )
    for index, host in enumerate(allow_hosts or ()):
        is_valid = isinstance(host, str) and (
            host == EVERYONE or parse_network(host) or _HOST_NAME.fullmatch(host)
        )
        require(f"allow_hosts[{index}]", host, is_valid, remedy)


def parse_network(text: str) -> Network | None:
    """Returns the network that an address or a CIDR block stands for, or None for other text.

    IPv4 addresses in IPv6 form (`::ffff:10.0.0.1`) come back as IPv4, which is how they travel.
    """
    try:
        network = ipaddress.ip_network(re.sub("%[^/]*", "", text), strict=False)
    except ValueError:
        return None
    if network.version == 6 and (mapped := network.network_address.ipv4_mapped):
        return ipaddress.IPv4Network((mapped, network.prefixlen - 96))
    return network


def parse_address(text: str) -> Address:
    """Parses a socket peer's IP address, dropping any `%scope` and unwrapping IPv4-mapped IPv6."""
    address = ipaddress.ip_address(text.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


class AllowedHosts:
    """The hosts that may connect: loopback, and the given addresses, networks and host names.

    `networks` lists them all, merged. A name stands for the addresses that it last resolved to.
    """

    def __init__(self, hosts: Iterable[str]) -> None:
        parsed = {host: parse_network(host) for host in (*_LOOPBACK, *hosts)}
        self._networks_by_host = {host: [net] if net else [] for host, net in parsed.items()}
        self._names = [host for host, network in parsed.items() if not network]
        self._merge()

    def __contains__(self, address: Address) -> bool:
        return any(address in network for network in self.networks)

    @property
    def unresolved(self) -> list[str]:
        return [name for name in self._names if not self._networks_by_host[name]]

    def resolve(self) -> bool:
        """Looks up every host name in DNS again, and returns whether `networks` changed."""
        for name in self._names:
            # A name keeps its addresses while DNS is down. A label that is too long never has any.
            with contextlib.suppress(OSError, UnicodeError):
                found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
                addresses = (parse_address(str(address[0])) for *_, address in found)
                self._networks_by_host[name] = list(map(ipaddress.ip_network, addresses))
        before = self.networks
        self._merge()
        return self.networks != before

    def _merge(self) -> None:
        every = [network for networks in self._networks_by_host.values() for network in networks]
        self.networks: list[Network] = [
            *ipaddress.collapse_addresses(network for network in every if network.version == 4),
            *ipaddress.collapse_addresses(network for network in every if network.version == 6),
        ]
