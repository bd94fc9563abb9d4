"""One Kubeflow pipeline from raw data to an evaluated model.

`trainlane.client` starts runs from Python, and `trainlane.api` serves your own script or task within one.
"""

__version__ = "0.1.0"
