"""Image classification."""

BUILT_IN_MODELS = ("mnist-cnn", "resnet8", "resnet20", "resnet56")
CONFIG = "config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # what a model's folder calls them, in order of preference
