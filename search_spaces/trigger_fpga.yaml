# Tell γ, π⁰ and π⁺ apart from 16 shower shapes, in fixed point, with ever fewer bit operations.
# docs/fpga.md takes a round from here to an hls4ml project.
task: classification
data:
  inputs: {files: data/shapes.root, branch: ["e_L*", "width_*", "cells_*", "ratio_*", peak_L2, core_L2]}
  targets: {files: data/shapes.root, branch: pdg}
  split: {validation: 0.1, test: 0.1}
model: {name: mlp, widths: [64, 32]}
training:
  epochs: 60
  batch_size: 256
  lr: {loguniform: [6e-3, 1.5e-2]}
  weight_decay: 0.1
search:
  trials: 2
  early_stopping: none
quantization:
  bits: learned
  bops: [10000, 3000, 1000, 500, 250]
  target: hls4ml
pruning:
  trials: 4
  training: {epochs: 100}
