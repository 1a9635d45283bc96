# A published ResNet-18, given a new head for Fashion-MNIST and then made faster. It needs model.safetensors of
# timm/resnet18.a1_in1k on Hugging Face, beside this file or named with --set search.initial_weights.file=PATH.
task: classification
data:                                 # 10,000 images, so that two cores do it in minutes
  inputs: {files: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz}
  targets: {files: /usr/share/datasets/fashion-mnist/t10k-labels-idx1-ubyte.gz}
model: {name: resnet18.py:ResNet18, classes: 10}
training: {epochs: 3, batch_size: 128, lr: 0.002}
search:
  initial_weights: {file: model.safetensors, skip: [fc]}
pruning: {sparsity: [0.8], structured: true, multiple_of: 16}
resources: {cpus: 2}
