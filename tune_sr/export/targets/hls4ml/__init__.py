"""The hls4ml target: a project that is built with g++, and kept only if it equals the model.

firmware    splits a quantised model into what the FPGA computes, and what comes before and after
network     turns the graph into hls4ml's layers
layers      has the layers with weights, roundings and poolings, each with its types
merges      has the layers that join tensors, and the sums over a set of particles
strategies  chooses how each layer is built, and refuses a network that could not be synthesised
bench       writes and runs the test bench
prepare     writes prepare.py, which computes what comes before and after
project     writes the folder, builds it, and compares it with the model
"""

from tune_sr.export.targets.base import FolderTarget
from tune_sr.export.targets.hls4ml.project import Fpga, write_projects

TARGET = FolderTarget(write_projects, Fpga)
