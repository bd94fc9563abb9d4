# A small ResNet on all of Fashion-MNIST (Zalando, MIT), on two nodes.
task: image-classification
data:
  # Address and checksums as TensorFlow Datasets lists them.
  source: http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/
  sha256:
    train-images-idx3-ubyte.gz: 3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84
    train-labels-idx1-ubyte.gz: a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845
    t10k-images-idx3-ubyte.gz: 346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073
    t10k-labels-idx1-ubyte.gz: 67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5
  classes: [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
model:
  name: resnet8
train:
  epochs: 3
  batch_size: 64
  learning_rate: 1e-2
  weight_decay: 0.05
  warmup: 0.15
  schedule: linear
cluster:
  nodes: 2
