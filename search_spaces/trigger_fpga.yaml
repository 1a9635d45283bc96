# Tell γ, π⁰ and π⁺ apart from 16 shower shapes, in under 900 look-up tables of an FPGA.
# docs/fpga.md takes such a search to Verilog.
task: classification
data:
  inputs: {files: data/shapes.root, branch: ["e_L*", "width_*", "cells_*", "ratio_*", peak_L2, core_L2]}
  targets: {files: data/shapes.root, branch: pdg}
  split: {validation: 0.1, test: 0.1}
model: {name: mlp, widths: [48, 24]}
training:
  epochs: 40
  batch_size: 256
  lr: {loguniform: [6e-3, 1.5e-2]}
  weight_decay: 0.1
search:
  trials: 2
  metric: loss                # on 2,400 events it tells close trials apart better than the accuracy
  early_stopping: none
  budget: {luts: 860}         # the rest is for the estimate's error
quantization:
  bits: learned
  target: verilog
pruning:
  trials: 8
  training: {epochs: 120, lr: {loguniform: [5e-3, 2e-2]}, weight_decay: 0.015}
