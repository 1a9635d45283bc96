# Random showers that look real, from 2,000 weights. For your own files, add:
#   --set data.inputs.files=my_lr.root --set data.targets.files=my_hr.root
task: super_resolution
data:
  inputs: {files: ../tune_sr/sample/sample_lr.root}
  targets: {files: ../tune_sr/sample/sample_hr.root}
  split: {validation: 0.05, test: 0.15}   # one event has hundreds of halvings, so a few measure the likelihood well
model: {name: splits, width: 48}
training:
  epochs: 36
  batch_size: 8
  lr: {grid: [0.007, 0.014]}
pruning:
  sparsity: [0.53, 0.7646]   # 4,000 and 2,000 weights
  gradual: 0.6
  trials: 1
  training: {epochs: 14, lr: 0.014}
