"""The rules for which hosts a workspace may reach. Nothing here makes a connection."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

Address = IPv4Address | IPv6Address
_TARGET = re.compile(r"(?:\[([0-9a-f:.]+)\]|((?:\*\.)?(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63})\.?)(?::([0-9]{1,5}))?")
_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# This address is registered as public, but Azure's machines reach their platform's services at it.
_AZURE_PLATFORM = ip_address("168.63.129.16")


def parse_target(text: str) -> tuple[str, int]:
    """Parse `host` or `host:port` into a normalized host and a port. Raises `ValueError`."""
    found = _TARGET.fullmatch(text.lower()) if len(text) < 300 and text.isascii() else None
    port = int(found[3] or 443) if found else 0
    if found is None or not 0 < port < 65536:
        raise ValueError(f"{text!r} is not a host: write example.com, *.example.com, example.com:8443 or 10.0.0.5:443")
    return str(ip_address(found[1])) if found[1] else found[2], port


def is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address):
        inner = IPv4Address(address.packed[-4:]) if address in _NAT64 else address.ipv4_mapped or address.sixtofour
        if inner is not None:
            return is_public(inner)
        if address not in _GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and address != _AZURE_PLATFORM


class Allowlist:
    def __init__(self, entries: Iterable[str]) -> None:
        self.targets = {parse_target(entry) for entry in entries}

    def allows_name(self, host: str, port: int) -> bool:
        """Whether the host is listed. Check this before resolving the name, since a lookup alone can leak data."""
        return "*" not in host and any(
            port == listed_port and (host == listed or (listed.startswith("*.") and host.endswith(listed[1:])))
            for listed, listed_port in self.targets
        )

    def allows_address(self, address: str, port: int) -> bool:
        """Whether an address that a listed name resolves to may be used: it must be public, or listed itself."""
        parsed = ip_address(address)
        return is_public(parsed) or (str(parsed), port) in self.targets
