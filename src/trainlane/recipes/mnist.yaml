# The classic convolutional network on MNIST, for three epochs on two nodes.
task: image-classification
data:
  # Addresses and checksums as TensorFlow Datasets and torchvision list them.
  source: https://storage.googleapis.com/cvdf-datasets/mnist/
  mirrors: [https://ossci-datasets.s3.amazonaws.com/mnist/]
  sha256:
    train-images-idx3-ubyte.gz: 440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609
    train-labels-idx1-ubyte.gz: 3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c
    t10k-images-idx3-ubyte.gz: 8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6
    t10k-labels-idx1-ubyte.gz: f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6
model:
  name: mnist-cnn
train:
  epochs: 3
  batch_size: 64
  learning_rate: 2e-3
cluster:
  nodes: 2
