# LeNet-300-100 on Fashion-MNIST, made faster by removing whole neurons.
task: classification
data:                                 # Debian installs these files with dataset-fashion-mnist
  inputs: {files: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz}
  targets: {files: /usr/share/datasets/fashion-mnist/train-labels-idx1-ubyte.gz}
  test:
    inputs: {files: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz}
    targets: {files: /usr/share/datasets/fashion-mnist/t10k-labels-idx1-ubyte.gz}
  split: {validation: 0.1}
model: {name: mlp, widths: [300, 100], transform: linear}
training:
  epochs: 12
  batch_size: 256
  lr: {loguniform: [1e-3, 4e-3]}
  weight_decay: 0.1
search:
  trials: 2
pruning:
  structured: true
  method: layer
  sparsity: [0.6, 0.8, 0.86]
  tolerance: 0.01
  trials: 2
  training: {epochs: 20, lr: {loguniform: [3e-3, 1e-2]}}
