# A tagger of top jets, with a penalty on the correlation between its score and the mass of background jets.
task: classification
data:
  samples:
    background: {files: data/jets.root, cut: label < 2}
    signal: {files: data/jets.root, cut: label == 4}
  inputs: {branch: "part_*", length: 16}
  extras: [jet_mass]                  # the step and the metric see it, and the network does not
model: {name: deep_sets, width: 16}
training:
  step: {name: decorrelation.py:step, strength: {loguniform: [0.3, 30]}}
  epochs: 8
  batch_size: 512                     # a correlation needs many jets
search: {metric: decorrelation.py:merit, mode: max, trials: 6}
pruning: {sparsity: [0.5], trials: 2}
