"""Short-lived keys for browsers. Each opens calls with a preset session, and nothing else."""

import hashlib
import secrets
import time
from typing import NamedTuple

from cachetools import TLRUCache

from ..errors import ApiError

PREFIX = "ek_"
_MOST_BYTES, _ENTRY_BYTES = 64_000_000, 600


class Secret(NamedTuple):
    session: bytes
    """As JSON, whose size is known."""
    expires_at: int


class ClientSecrets:
    def __init__(self) -> None:
        self._by_digest: TLRUCache[bytes, Secret] = TLRUCache(
            _MOST_BYTES, lambda _, secret, now: secret.expires_at, time.time, _size
        )

    def add(self, secret: Secret) -> str:
        """Returns its value. One that was given out is never dropped to make room."""
        self._by_digest.expire()
        if self._by_digest.currsize + _size(secret) > self._by_digest.maxsize:
            problem = "the server holds too many client secrets; let them expire sooner"
            raise ApiError(problem, status=429, code="too_many_requests")
        value = PREFIX + secrets.token_hex(16)
        self._by_digest[_digest(value)] = secret
        return value

    def find(self, value: str) -> Secret | None:
        return self._by_digest.get(_digest(value))


def _digest(value: str) -> bytes:
    """So that the time of a look-up tells nothing of the values."""
    return hashlib.sha256(value.encode(errors="replace")).digest()


def _size(secret: Secret) -> int:
    return _ENTRY_BYTES + len(secret.session)
