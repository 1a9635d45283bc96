"""Independent seeds for every random choice, all derived from the space's one seed."""

import hashlib


def derive(*parts: object) -> int:
    """A 31-bit seed that depends on the parts alone: not on the process, the platform or earlier draws."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:4], "big") >> 1
