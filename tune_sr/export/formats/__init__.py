"""The formats that a round can be exported in. Each is a file here that holds its `FORMAT`."""

import importlib

from tune_sr.export.formats.base import Format

# The file here, by the output's ending.
FORMATS = {".c": "c", ".onnx": "onnx", ".pt2": "program", ".pt": "state_dict"}
# Those that --format names, with their endings. They serve quantised rounds alone.
NAMED_FORMATS = {"qonnx": ".onnx"}


def format_for(kind: str) -> Format:
    """By its ending or its name."""
    return importlib.import_module(f"{__name__}.{kind if kind in NAMED_FORMATS else FORMATS[kind]}").FORMAT
