# A linear head on a frozen DINOv2, for tens to hundreds of photos a class. Give data.source a folder for each class.
task: image-classification
data:
  augment: none  # so that each photo's features are computed once
model:
  name: facebook/dinov2-small
  freeze: true
train:
  epochs: 30
  batch_size: 32
  learning_rate: 1e-3
  class_weights: balanced
  eval_epochs: 0
  save_epochs: 0
