"""The model to start from, and which of its weights are trained."""

from trainlane.settings.fields import IMAGE, Section, setting


class Model(Section):
    name: str = setting("", "A torchvision classifier, `resnet8`, `resnet20`, `resnet56` or `mnist-cnn`.")
    weights: str = setting(
        "",
        "Starting weights: a file, a URL, or torchvision's name for them (`DEFAULT`).",
        only=IMAGE,
        free=True,
    )
    secret: str = setting("", "On a cluster, the secret with `HF_TOKEN`, or a data connection.", free=True)


class Lora(Section):
    rank: int = setting(8, "The adapters' rank.", ge=1)
