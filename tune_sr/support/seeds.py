"""Derive an independent seed for every random choice from the space's one seed."""

import hashlib


def derive(*parts: object) -> int:
    """Return a 31-bit seed that depends only on the parts, and not on the process or the platform."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:4], "big") >> 1
