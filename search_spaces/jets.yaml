# Tell gluon, quark, W, Z and top jets apart by their 16 hardest particles, with under 700 weights.
# docs/particle-sets.md explains the model.
task: classification
data:
  inputs: {files: data/jets.root, branch: [part_pt, part_eta, part_phi, part_charged], length: 16}
  targets: {files: data/jets.root, branch: label}
  split: {validation: 0.1, test: 0.1}
model: {name: deep_sets, width: 32, depth: 3}
training:
  epochs: 40
  batch_size: 512
  lr: {loguniform: [0.015, 0.04]}
  weight_decay: 0.1
search:
  trials: 2
pruning:
  sparsity: [0.7, 0.871]              # 1,622 and 698 of 5,408 weights
  gradual: 0.6
  trials: 2
  training: {epochs: 50}
