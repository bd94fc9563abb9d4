# A small ResNet on a shipped Fashion-MNIST sample, on two nodes. Needs no network.
task: image-classification
data:
  source: sample://fashion-mnist
  classes: [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
model:
  name: resnet8
train:
  epochs: 4
  batch_size: 32
  learning_rate: 1e-2
  weight_decay: 0.05
  warmup: 0.15
  schedule: linear
cluster:
  nodes: 2
