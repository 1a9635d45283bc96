# A cheap recipe that does well (docs/benchmarks.md): tune once, then give each round one long trial
# that rewinds the learning rate.
task: super_resolution
data:
  inputs: {files: ../tune_sr/sample/sample_lr.root}
  targets: {files: ../tune_sr/sample/sample_hr.root}
training:
  epochs: 12
  lr: {loguniform: [3e-3, 6e-2]}
  flips: true
search:
  trials: 3
  early_stopping: none
pruning:
  sparsity: [0.8, 0.93, 0.965]
  method: lamp
  trials: 1                           # the one trial takes the last winner's values
