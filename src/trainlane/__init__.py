"""One Kubeflow pipeline from raw data to an evaluated model. The Python API is `trainlane.client`."""

__version__ = "0.1.0"
