"""The formats that a round can be exported in. Each is a file here that holds its `FORMAT`."""

import importlib

from tune_sr.export.formats.base import Format

# The file here, by the output's ending.
FORMATS = {".c": "c", ".onnx": "onnx", ".pt2": "program", ".pt": "state_dict"}


def format_for(suffix: str) -> Format:
    return importlib.import_module(f"{__name__}.{FORMATS[suffix]}").FORMAT
