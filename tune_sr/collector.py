"""Python's cycle collector, in the processes that are ours alone."""

import gc


def collect_rarely() -> None:
    """At its default pace it takes a quarter of the time that importing torch does, and finds nothing."""
    gc.set_threshold(50_000, 20, 20)
