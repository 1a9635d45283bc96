"""The Verilog target: a pipeline that alkaid writes, and that is kept only if it equals the model.

project     writes the folder, and runs its test bench
design      compares a circuit with its model, also ahead of any training
ports       describes the bits of the ports, for the test bench, the script and the page
circuit     the whole circuit of a model, and its pipeline stages
elements    unrolls a graph into the single numbers of one event
lowering    chooses the gates for each of those
signals     exact fixed-point arithmetic in gates
steps       finds the step function that lies between a value and its rounding
tables      builds a step function in gates
estimate    the look-up tables that synthesis will make of a circuit

alkaid is optional. Only `design.circuits` leads to the modules that import it.
"""

from functools import partial

from tune_sr.export.targets.base import FolderTarget
from tune_sr.export.targets.verilog.project import Clocking, write_project

TARGET = FolderTarget(partial(write_project, "verilog"), Clocking)
