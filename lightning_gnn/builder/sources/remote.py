"""Requests to the file system behind a URL, tried again after a failure that may pass."""

import logging
import socket
import ssl
import time
from collections.abc import Callable
from typing import Any, TypeVar

from lightning_gnn.errors import InputError, is_full

log = logging.getLogger(__name__)
T = TypeVar("T")
RETRY_SECONDS: tuple[float, ...] = (1, 2, 4, 8)  # the wait before each further try
SILENCE_SECONDS: float = 60  # after which an HTTP server counts as gone
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


def request(url: str, action: Callable[[Any, str], T]) -> T:
    """Return `action(file_system, path)`, which must be safe to run again from its start."""
    name = without_query(url)
    waits = list(RETRY_SECONDS)
    while True:
        try:
            return action(*_file_system(url))
        except Exception as error:  # each protocol's package has its own
            if isinstance(error, InputError) or is_full(error):
                raise
            reason = _reason(error).replace(url, name)[:300]
            if not is_transient(error):
                raise InputError(f"Cannot read {name}: {reason}") from None
            if not waits:
                tries = len(RETRY_SECONDS) + 1
                raise InputError(f"Cannot read {name} in {tries} tries: {reason}") from None
        wait = waits.pop(0)
        log.warning("Cannot read %s (%s). Trying again in %g s.", name, reason, wait)
        time.sleep(wait)


def without_query(url: str) -> str:
    """Return what messages call a URL, whose query can hold a secret."""
    return url.partition("?")[0]


def is_transient(error: BaseException) -> bool:
    import aiohttp

    cause = _first_cause(error)
    if isinstance(cause, aiohttp.ClientResponseError):
        return cause.status in _TRANSIENT_STATUSES
    if isinstance(cause, socket.gaierror):
        return cause.errno == socket.EAI_AGAIN  # and not an unknown host
    if isinstance(cause, ssl.SSLCertVerificationError):
        return False
    lost = (
        ConnectionError,
        TimeoutError,
        aiohttp.ClientConnectionError,
        aiohttp.ClientPayloadError,
    )
    return any(isinstance(each, lost) for each in _chain(error))


def is_missing(error: FileNotFoundError) -> bool:
    """Return whether a file is really missing, and not out of reach or forbidden."""
    import aiohttp

    cause = _first_cause(error)
    if isinstance(cause, aiohttp.ClientResponseError):
        return cause.status in (404, 410)
    return not any(isinstance(each, aiohttp.ClientError) for each in _chain(error))


def _file_system(url: str) -> tuple[Any, str]:
    import aiohttp
    import fsspec

    options = {}
    if url.startswith(("http://", "https://")):
        # By default, aiohttp ends any transfer after five minutes, however well it is going.
        options["timeout"] = aiohttp.ClientTimeout(
            sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS
        )
    return fsspec.core.url_to_fs(url, skip_instance_cache=True, **options)


def _chain(error: BaseException) -> list[BaseException]:
    """Return an error and its causes. fsspec reports most failures as a missing file."""
    errors = [error]
    while errors[-1].__cause__:
        errors.append(errors[-1].__cause__)
    return errors


def _first_cause(error: BaseException) -> BaseException:
    return _chain(error)[-1]


def _reason(error: BaseException) -> str:
    import aiohttp

    cause = _first_cause(error)
    if isinstance(cause, aiohttp.ClientResponseError):
        return f"HTTP {cause.status} {cause.message}"
    return f"{type(cause).__name__}: {cause}"
