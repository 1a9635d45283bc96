"""Moved to `inference`."""

from tune_sr.data.inference.discovery import Discovery

__all__ = ["Discovery"]
