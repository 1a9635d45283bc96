# A tagger of top against quark jets, with a penalty on the correlation between its score and the quark jets' mass.
task: classification
data:
  samples:
    background: {files: data/jets.root, cut: label == 1}
    signal: {files: data/jets.root, cut: label == 4}
  inputs: {branch: "part_*", length: 16}
  extras: [jet_mass]                  # the step and the metric see it, and the network does not
model: {name: deep_sets, width: 16}
training:
  step: {name: decorrelation.py:step, strength: {loguniform: [0.3, 10]}}
  epochs: 12
  lr: {loguniform: [3e-3, 3e-2]}
  batch_size: 512                     # a correlation needs many jets
search: {metric: decorrelation.py:merit, mode: max, trials: 6}
pruning: {sparsity: [0.5], trials: 2}
