"""Which hosts a workspace may reach. Only decisions: nothing here connects."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

Address = IPv4Address | IPv6Address
_TARGET = re.compile(r"(?:\[([0-9a-f:.]+)\]|((?:\*\.)?(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63})\.?)(?::([0-9]{1,5}))?")
_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# Public by the registry, but it is where Azure's machines find their platform.
_AZURE_PLATFORM = ip_address("168.63.129.16")


def parse_target(text: str) -> tuple[str, int]:
    """`host` or `host:port`, in one spelling. Raises `ValueError`."""
    found = _TARGET.fullmatch(text.lower()) if len(text) < 300 and text.isascii() else None
    if found is None or not 0 < (port := int(found[3] or 443)) < 65536:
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

    def names(self, host: str, port: int) -> bool:
        """Asked before the name is resolved, since a lookup alone can carry data out."""
        return "*" not in host and any(
            port == listed_port and (host == listed or (listed.startswith("*.") and host.endswith(listed[1:])))
            for listed, listed_port in self.targets
        )

    def reaches(self, address: str, port: int) -> bool:
        """Asked of each address that a listed name resolves to."""
        parsed = ip_address(address)
        return is_public(parsed) or (str(parsed), port) in self.targets
