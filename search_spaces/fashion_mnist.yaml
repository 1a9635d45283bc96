# LeNet-300-100 on Fashion-MNIST, down to 0.5% of its weights.
task: classification
data:                                 # Debian installs these files with dataset-fashion-mnist
  inputs: {files: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz}
  targets: {files: /usr/share/datasets/fashion-mnist/train-labels-idx1-ubyte.gz}
  test:
    inputs: {files: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz}
    targets: {files: /usr/share/datasets/fashion-mnist/t10k-labels-idx1-ubyte.gz}
  split: {validation: 0.1}
model: {name: mlp, widths: [300, 100], transform: sqrt, dropout: 0.2}
training:
  epochs: 25
  batch_size: 256
  lr: {loguniform: [1e-3, 4e-3]}
  weight_decay: 0.1
search:
  trials: 2
pruning:
  sparsity: [0.9, 0.96, 0.98, 0.99, 0.995]
  method: global
  gradual: 0.7
  trials: 2
  training: {epochs: 80, batch_size: 1024, lr: {loguniform: [0.025, 0.06]}, weight_decay: 0.2}
