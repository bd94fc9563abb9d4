# ResNet-20 on CIFAR-10, on two nodes.
task: image-classification
data:
  # Address and checksum as TensorFlow Datasets lists them.
  source: https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz
  sha256: c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd
model:
  name: resnet20
train:
  epochs: 30
  batch_size: 64
  optimizer: sgd
  learning_rate: 0.1
  weight_decay: 5e-4
cluster:
  nodes: 2
