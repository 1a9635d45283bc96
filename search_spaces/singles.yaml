# Tell photons (22), neutral pions (111) and charged pions (211) apart by their coarse layers.
task: classification
data:
  inputs: {files: data/singles.root}
  targets: {files: data/singles.root, branch: pdg}
model:
  choice:
    - {name: mlp, widths: [64, 32], dropout: {uniform: [0, 0.3]}}
    - {name: cnn, width: {choice: [8, 16]}}
training:
  epochs: 8
  lr: {loguniform: [5e-4, 5e-3]}
  flips: true
search:
  trials: 6
pruning:
  sparsity: [0.8, 0.95]
  trials: 2
  training: {epochs: 5}
