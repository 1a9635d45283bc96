# Tell gluon, quark, W, Z and top jets apart in an FPGA, from the raw whole numbers of their 16 hardest particles.
# Round 1 takes under 30,000 look-up tables. Rounds 2 and 3 lie near 12,000, and the best within that is recommended.
task: classification
data:
  inputs: {files: data/jets.root, branch: [part_pt, part_eta, part_phi, part_charged], length: 16}
  targets: {files: data/jets.root, branch: label}
  split: {validation: 0.1, test: 0.1}
model: {name: deep_sets, width: 24}
training:
  epochs: 40
  batch_size: 512
  lr: 0.02
  weight_decay: 0.05
search:
  budget: {luts: 12000}
quantization:
  bits: [float, learned]
  bops: [19000, 8200, 7000]
  target: verilog
pruning:
  training: {epochs: 90, weight_decay: 0.015}
