"""Image classification."""

BUILT_IN_MODELS = ("mnist-cnn", "resnet8", "resnet20", "resnet56")
