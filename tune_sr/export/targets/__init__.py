"""The registry of export targets. Each is a module here that holds its `TARGET`, as `base` describes it."""

import importlib
from typing import Any

# A target that the output's ending chooses is listed under that ending, and one that --format names by name.
TARGETS = {
    ".c": "c",
    ".onnx": "onnx",
    ".pt2": "torch_program",
    ".pt": "state_dict",
    "hls4ml": "hls4ml",
    "qonnx": "qonnx",
    "verilog": "verilog",
    "vhdl": "vhdl",
}
ENDINGS = [key for key in TARGETS if key.startswith(".")]
FORMATS = [key for key in TARGETS if key not in ENDINGS]


def target_for(key: str) -> Any:
    """Return the FileTarget or the FolderTarget for an ending or a format's name."""
    return importlib.import_module(f"{__name__}.{TARGETS[key]}").TARGET
