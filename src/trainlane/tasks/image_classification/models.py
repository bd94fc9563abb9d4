"""Our small networks and torchvision's classifiers, by name."""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from trainlane.errors import InputError
from trainlane.settings.load import suggest
from trainlane.tasks.image_classification import BUILT_IN_MODELS


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3)
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.second(self.first(x).relu_())
        return y.add_(self.shortcut(x)).relu_()


def _small_resnet(depth: int, channels: int, classes: int) -> nn.Module:
    """The CIFAR network of He et al. (2015), with projections where the width changes."""
    widths = [width for width in (16, 32, 64) for _ in range((depth - 2) // 6)]
    blocks = [_Residual(*pair) for pair in zip([16, *widths], widths, strict=False)]
    return nn.Sequential(
        OrderedDict(
            stem=nn.Sequential(*_convolution(channels, 16, 3), nn.ReLU(inplace=True)),
            blocks=nn.Sequential(*blocks),
            pool=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            head=nn.Linear(64, classes),
        )
    )


def _mnist_cnn(channels: int, classes: int, size: tuple[int, int]) -> nn.Module:
    height, width = ((side - 4) // 2 for side in size)
    return nn.Sequential(
        OrderedDict(
            features=nn.Sequential(
                nn.Conv2d(channels, 32, 3),
                nn.ReLU(inplace=True),
                nn.Conv2d(32, 64, 3),
                nn.MaxPool2d(2),  # before the ReLU: the same function, on a quarter of the values
                nn.ReLU(inplace=True),
                nn.Dropout(0.25),
                nn.Flatten(),
            ),
            hidden=nn.Sequential(nn.Linear(64 * height * width, 128), nn.ReLU(inplace=True), nn.Dropout(0.5)),
            head=nn.Linear(128, classes),
        )
    )


def _torchvision_weights(name: str) -> Any:
    import torchvision  # two seconds that the built-in models do not need

    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise InputError(
            f"Unknown model.name '{name}'.{suggest(name, [*known, *BUILT_IN_MODELS])} "
            f"Choose one of torchvision's classifiers, or {', '.join(BUILT_IN_MODELS)}."
            + (" A hub model's weights go in model.weights, as hf://OWNER/NAME." if "/" in name else "")
        )
    return torchvision.models.get_model_weights(name)


def smallest_input(name: str) -> int:
    if name in BUILT_IN_MODELS:
        return 6 if name == "mnist-cnn" else 4
    if name.startswith("vit_"):
        return 224
    return int(max(_torchvision_weights(name).DEFAULT.meta["min_size"]))


def weights_url(name: str, weights: str) -> str:
    """Check a model's name, and find where torchvision keeps the named weights, if any are named."""
    choices = _torchvision_weights(name).__members__
    if weights and weights.upper() not in choices:
        raise InputError(f"model.weights is '{weights}', which is no file. {name} has {', '.join(choices)}.")
    return str(choices[weights.upper()].url) if weights else ""


def create(name: str, channels: int, classes: int, size: tuple[int, int], *, pretrained: bool) -> nn.Module:
    if name == "mnist-cnn":
        return _mnist_cnn(channels, classes, size)
    if name in BUILT_IN_MODELS:
        return _small_resnet(int(name.removeprefix("resnet")), channels, classes)
    import torchvision

    options: dict[str, Any] = {}
    if name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True, "transform_input": pretrained}
    elif name.startswith("vit_"):
        options = {"image_size": size[0]}
    elif name.startswith("maxvit"):
        options = {"input_size": size}
    model: nn.Module = torchvision.models.get_model(name, num_classes=classes, **options)
    return model


def _read_weights(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    state: Any
    try:
        state = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
        state = next((state[key] for key in ("state_dict", "model") if isinstance(state.get(key), dict)), state)
        return {key.removeprefix("module."): value for key, value in state.items() if isinstance(value, Tensor)}
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, AttributeError, EOFError, LookupError):
        raise InputError(
            f"{path} holds no weights. Give a safetensors file, or a state dict of plain tensors."
        ) from None


def load_starting_weights(model: nn.Module, path: Path) -> bool:
    """Take every tensor from the file. Only a head made for other classes stays fresh; the result tells if it did."""
    state = _read_weights(path)
    for old in ("norm.1", "conv.1", "norm.2", "conv.2"):  # torchvision's DenseNet files predate a renaming
        state = {key.replace(old, old.replace(".", "")) if "denselayer" in key else key: state[key] for key in state}
    own = model.state_dict()
    head = [name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)][-1]
    unfit = [key for key in own if key not in state or state[key].shape != own[key].shape]
    wrong = [key for key in unfit if not key.startswith(f"{head}.") and not key.endswith("num_batches_tracked")]
    wrong += [key for key in state if key not in own and not key.lower().startswith("aux")]
    if wrong:
        raise InputError(
            f"{path} was made for another model: {len(wrong)} tensors are missing, extra or of another shape, "
            f"such as {wrong[0]}. Check model.name."
        )
    model.load_state_dict({key: own[key] if key in unfit else state[key] for key in own})
    return any(key.startswith(f"{head}.") for key in unfit)
