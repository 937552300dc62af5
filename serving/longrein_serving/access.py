"""Control who may call the server, through the bearer token and the address that it listens on."""

import errno
import hashlib
import hmac
import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from longrein_base.errors import InputError

TOKEN_VARIABLE = "LONGREIN_TOKEN"


def read_token(given: str | None = None) -> str:
    """Return the given token, or else the environment's. It is empty if there is none."""
    token = (os.environ.get(TOKEN_VARIABLE, "") if given is None else given).strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"The token ({TOKEN_VARIABLE}) must be one line of ASCII, because it travels in a header.")
    return token


def token_digest() -> bytes | None:
    """Hash the token. A server keeps only the hash, because Ray stores and shows a deployment's arguments."""
    token = read_token()
    return hashlib.sha256(token.encode()).digest() if token else None


def is_authorized(header: bytes, digest: bytes) -> bool:
    scheme, _, token = header.partition(b" ")
    return hmac.compare_digest(hashlib.sha256(token.strip()).digest(), digest) and scheme.lower() == b"bearer"


def resolve(host: str) -> str:
    """Resolve a host to an IP address, preferring IPv4."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(f"The host {host!r} is not an IP address or a known name.") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def check_exposure(host: str, no_auth: bool) -> None:
    if not (no_auth or read_token() or ipaddress.ip_address(resolve(host)).is_loopback):
        raise InputError(
            f"Other machines could call a server that listens on {host}. "
            f"Set {TOKEN_VARIABLE} to a secret that callers must send, or pass --no-auth."
        )


@contextmanager
def reserved_port(host: str, port: int) -> Iterator[int]:
    """Hold a port for Serve, and yield its number; 0 takes a free one.

    Serve listens with SO_REUSEPORT, so two servers on one port would silently split the requests. On Linux, a socket
    stays bound here without listening. Serve can still listen on its port, but a second Longrein cannot reserve it.
    """
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # An earlier server's closed connections linger.
        try:
            holder.bind((host, port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise InputError(f"Port {port} on {host} is in use. Choose another with --port.") from None
            raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
        port = holder.getsockname()[1]
        if sys.platform == "linux":
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        else:
            holder.close()
        yield port
