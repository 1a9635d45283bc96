# An autoencoder that is trained on quark jets alone, and judged by how many top jets it finds.
# No signal jet moves its weights. Those of the validation split choose the trial, the epoch and the round.
task: classification
data:
  samples:
    background: {files: data/jets.root, cut: label == 1}
    signal: {files: data/jets.root, cut: label == 4}
  inputs: {branch: [part_pt, part_eta, part_phi], length: 16}
model: {name: anomaly.py:Autoencoder, latent: {int: [2, 12]}}
training: {step: anomaly.py:step, epochs: 10, batch_size: 512}
search: {metric: efficiency, rate: 0.05, trials: 6}
pruning: {sparsity: [0.7], trials: 2}
