# Tell γ, π⁰ and π⁺ apart from 16 shower shapes, with a tenth of the weights.
task: classification
data:
  inputs: {files: data/shapes.root, branch: ["e_L*", "width_*", "cells_*", "ratio_*", peak_L2, core_L2]}
  targets: {files: data/shapes.root, branch: pdg}
  split: {validation: 0.1, test: 0.1}
model: {name: mlp, widths: [128, 64, 64]}
training:
  epochs: 40
  batch_size: 256
  lr: {loguniform: [3e-3, 1.5e-2]}
  weight_decay: 0.05
search:
  trials: 2
pruning:
  sparsity: [0.7, 0.9]
  gradual: 0.6
  trials: 2
