# A short training of a small residual network, whose exports c_networks.py times.
task: classification
data:
  inputs: {files: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz}
  targets: {files: /usr/share/datasets/fashion-mnist/t10k-labels-idx1-ubyte.gz}
model: {name: resnet8.py:ResNet8}
training: {epochs: 1, batch_size: 64, lr: 0.01}
search: {trials: 1}
pruning: {sparsity: [0.9], trials: 1}
