# The quick start: tune a small network on 1,500 simulated showers, then halve its weights three times.
task: super_resolution
data:                                 # paths are relative to this file
  inputs: {files: ../tune_sr/sample/sample_lr.root}
  targets: {files: ../tune_sr/sample/sample_hr.root}
model:
  name: shares
  width: {choice: [32, 64]}           # any value under model and training may be a distribution
training:
  epochs: 12
  lr: {loguniform: [3e-3, 3e-2]}
  flips: true                         # this detector looks the same in a mirror
search:
  trials: 6                           # for the dense network
pruning:
  sparsity: [0.5, 0.75, 0.875]        # cumulative, one round each
  trials: 4                           # in each round
  training: {epochs: 6}
