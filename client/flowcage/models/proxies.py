"""Which proxy, if any, the environment's variables give for an address."""

import ipaddress
import urllib.request
from contextlib import suppress
from urllib.parse import urlsplit

import httpx2

from flowcage.seam.errors import misconfigured


def proxy_for(url: str) -> httpx2.Proxy | None:
    """The proxy for `url`. httpx itself would fail on any variable that it cannot use, even for an excluded host."""
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    kind = parts.scheme if proxies.get(parts.scheme) else "all"
    address = proxies.get(kind)
    if not address or _is_direct(parts.hostname or "", proxies.get("no", "")):
        return None
    if urllib.request.proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    # Desktops write socks:// for SOCKS 5.
    address = address.replace("socks://", "socks5://") if "://" in address else f"http://{address}"
    try:
        return httpx2.Proxy(address)
    except (ValueError, httpx2.InvalidURL):
        # It may hold a password, so it is not repeated.
        raise misconfigured(
            f"{kind.upper()}_PROXY is no http, https or socks5 URL: correct it, or add {parts.hostname} to NO_PROXY"
        ) from None


def _is_direct(host: str, no_proxy: str) -> bool:
    """Whether `host` is this machine, or in a network of NO_PROXY. urllib reads only the names there."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if address in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return address.is_loopback or address.is_unspecified
