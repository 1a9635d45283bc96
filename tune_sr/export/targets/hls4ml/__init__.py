"""The hls4ml target: a project that is built with g++, and kept only if it equals the model.

firmware    splits a quantised model into what the FPGA computes, and what comes before and after
layers      turns a chain of nodes into hls4ml's layers, each with its types
strategies  chooses how each layer is built, and refuses a network that could not be synthesised
bench       writes and runs the test bench
prepare     writes prepare.py, which computes what comes before and after
project     writes the folder, builds it, and compares it with the model
"""

from tune_sr.export.targets.base import FolderTarget
from tune_sr.export.targets.hls4ml.project import Fpga, write_projects

TARGET = FolderTarget(write_projects, Fpga)
