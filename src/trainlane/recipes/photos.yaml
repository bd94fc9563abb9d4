# A pretrained ResNet-18 for your own photos. Give data.source a folder for each class.
task: image-classification
model:
  name: resnet18
  weights: hf://timm/resnet18.a1_in1k
train:
  epochs: 5
  batch_size: 16
  learning_rate: 1e-3
  warmup: 0.1
