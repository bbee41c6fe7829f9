"""The entries of `cors_origins`, which must equal a browser's `Origin` header to the letter."""

import re

from sameseed.core.errors import SetupError

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:]+\])(?::([1-9][0-9]{0,4}))?/?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}


def as_browsers_send(origin: str) -> str:
    """In lower case, and with neither a default port nor the slash that an address bar adds."""
    if origin == "*":
        return origin
    if not (match := _ORIGIN.fullmatch(origin.lower())):
        raise SetupError(
            "cors_origins takes * alone, or a scheme, an ASCII host and perhaps a port, "
            f"such as http://localhost:3000, not {origin!r:.80}."
        )
    scheme, host, port = match.groups()
    return f"{scheme}://{host}" if port in (None, _DEFAULT_PORTS.get(scheme)) else f"{scheme}://{host}:{port}"
