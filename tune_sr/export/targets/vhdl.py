"""The VHDL target: the circuit of the Verilog target, in the other language."""

from functools import partial

from tune_sr.export.targets.base import FolderTarget
from tune_sr.export.targets.verilog.project import Clocking, write_project

TARGET = FolderTarget(partial(write_project, "vhdl"), Clocking)
