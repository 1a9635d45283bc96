# Super-resolution down to 500 weights. For your own files, add:
#   --set data.inputs.files=my_lr.root --set data.targets.files=my_hr.root
task: super_resolution
data:
  inputs: {files: ../tune_sr/sample/sample_lr.root}
  targets: {files: ../tune_sr/sample/sample_hr.root}
model: {name: shares, width: 64}
training:
  epochs: 16
  lr: {loguniform: [4e-3, 3e-2]}
  weight_decay: 0.01
  flips: true                         # this detector looks the same in a mirror
search:
  trials: 2
pruning:
  sparsity: [0.93, 0.965, 0.98245, 0.99123]   # 3,987, 1,994, 1,000 and 500 of 56,960 weights
  criterion: taylor                   # it moves the weights to the layers that misplace the most energy
  method: global
  gradual: 0.6
  trials: 2
  training: {epochs: 24, lr: {loguniform: [1e-2, 3e-2]}}
