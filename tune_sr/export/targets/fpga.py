"""What the FPGA targets share: the flags that name a device, and events that drive a network to saturate."""

import re

import numpy as np

from tune_sr.errors import InputError

DEFAULT_PART = "xcvu13p-flga2577-2-e"


def check_device(part: str, clock_period: float | None) -> None:
    if not re.fullmatch(r"\w[\w.-]*", part, re.ASCII):  # It goes into a Tcl script.
        raise InputError(f"--part {part!r}: give the FPGA's part number, such as {DEFAULT_PART}.")
    if clock_period is not None and not 0 < clock_period < float("inf"):
        raise InputError("--clock-period: give the period in ns, above zero.")


def saturating_events(bench: np.ndarray, most: int) -> np.ndarray:
    """Return real events whose cells are made far larger or smaller, or change their signs."""
    generator = np.random.default_rng(0)
    events = np.resize(bench, (min(most, max(8, len(bench))), bench.shape[1])).astype(float)
    factors = 10.0 ** generator.uniform(-3, 6, events.shape)
    factors[5::2] = 10.0 ** generator.uniform(-1, 1.5, factors[5::2].shape)  # These reach a range's edge.
    factors[:4] = np.array([0, 1e6, -1e6, 1e-6])[:, None]
    factors[4::2] *= generator.choice([-1, 1], factors[4::2].shape)
    return events * factors
