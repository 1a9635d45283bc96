# Super-resolution down to under 2,000 weights. For your own files, add:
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
  trials: 4
pruning:
  sparsity: [0.86, 0.93, 0.965]
  method: lamp
  gradual: 0.6
  trials: 2
  training: {epochs: 8}
