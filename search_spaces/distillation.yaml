# A small student with a frozen teacher. Search distillation_teacher.yaml first, from the same folder.
# Both have the same data and seed, and so the same split: the teacher has seen none of the test jets.
task: classification
data:
  inputs: {files: data/jets.root, branch: "part_*", length: 16}
  targets: {files: data/jets.root, branch: label}
model: {name: deep_sets, width: 12}
training:
  step: {name: distillation.py:Distillation, teacher: runs/distillation_teacher, temperature: {uniform: [1, 4]}}
  epochs: 8
  batch_size: 256
search: {trials: 4}
pruning: {sparsity: [0.5], trials: 2}
