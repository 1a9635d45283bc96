# The teacher of distillation.yaml.
task: classification
data:
  inputs: {files: data/jets.root, branch: "part_*", length: 16}
  targets: {files: data/jets.root, branch: label}
model: {name: deep_sets, width: 48}
training: {epochs: 15, batch_size: 256, lr: 0.01}
