# ResNet-50 on ImageNet. Give data.source a folder with train/CLASS/ and val/CLASS/.
# It suits one node of 8 GPUs. On more, each GPU gets too few images to be kept busy. An H100 takes the JPEGs of about
# 12 cores, so on Kubernetes or Slurm ask for them: cluster.cpus=96.
task: image-classification
data:
  image_size: 224
  # max_side: 400  # for a new run: photos are shrunk once, while sharding, so each epoch reads and decodes less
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
  compile: auto
