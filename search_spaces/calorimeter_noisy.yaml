# Super-resolution with 10 MeV of noise in every coarse cell, down to 2,000 weights.
# For files of your own that are noisy already, add:
#   --set data.inputs=my_lr.root --set data.targets.files=my_hr.root
task: super_resolution
data:
  inputs:
    coarsen: [[2, 1], [1, 1], [2, 2], [4, 4], [4, 4], [8, 8]]   # the grids of the bundled coarse images
    noise: 10
  targets: {files: ../tune_sr/sample/sample_hr.root}
model: {name: shares, width: 64}
training:
  epochs: 16
  lr: {grid: [0.007, 0.014]}
  weight_decay: 0.01
  flips: true                         # this detector looks the same in a mirror
pruning:
  sparsity: [0.9373, 0.9687]          # 3,997 and 1,995 of 63,744 weights
  criterion: taylor                   # it moves the weights to the layers that misplace the most energy
  method: global
  gradual: 0.6
  trials: 1
  training: {epochs: 16, lr: 0.015}
