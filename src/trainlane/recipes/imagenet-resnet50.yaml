# ResNet-50 on ImageNet. Give data.source a folder with train/CLASS/ and val/CLASS/.
task: image-classification
data:
  image_size: 224
model:
  name: resnet50
train:
  epochs: 90
  batch_size: 128
  global_batch_size: 1024  # the rate below belongs to it, so it stays the same on any number of GPUs
  optimizer: sgd
  learning_rate: 0.4
  weight_decay: 1e-4
  label_smoothing: 0.1
