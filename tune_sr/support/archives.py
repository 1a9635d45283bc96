"""Convert named arrays to and from the bytes of an .npz file."""

import io
from collections.abc import Mapping

import numpy as np


def packed(arrays: Mapping[str, np.ndarray]) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def unpacked(content: bytes) -> Mapping[str, np.ndarray]:
    return np.load(io.BytesIO(content))
