"""Our small networks and torchvision's classifiers, by name."""

from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainlane import console
from trainlane.errors import InputError
from trainlane.settings import unsupported
from trainlane.settings.load import suggest
from trainlane.tasks.image_classification import BUILT_IN_MODELS, weight_files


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
        unsupported.refuse(name)
        raise InputError(
            f"Unknown model.name '{name}'.{suggest(name, [*known, *BUILT_IN_MODELS])} "
            f"Choose one of torchvision's classifiers, or {', '.join(BUILT_IN_MODELS)}; "
            "or give timm/NAME, a transformers model's OWNER/NAME, or ./FOLDER."
        )
    return torchvision.models.get_model_weights(name)


def smallest_input(name: str) -> int:
    if name in BUILT_IN_MODELS or "/" in name:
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


def last_layer(model: nn.Module) -> str:
    layers: list[str] = [name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    return layers[-1]


def fitting_tensors(model: nn.Module, path: Path, *, by_shape: bool = True) -> tuple[dict[str, Tensor], str]:
    """The file's tensors for all but perhaps the last layer, and words for any that are passed over."""
    state = weight_files.read(path)
    for old in ("norm.1", "conv.1", "norm.2", "conv.2"):  # torchvision's DenseNet files predate a renaming
        state = {key.replace(old, old.replace(".", "")) if "denselayer" in key else key: state[key] for key in state}
    own, head = model.state_dict(), f"{last_layer(model)}."

    def under(prefix: str) -> dict[str, Tensor]:
        return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}

    def wrong(found: dict[str, Tensor]) -> list[str]:
        unfit = [key for key in own if key not in found or (by_shape and found[key].shape != own[key].shape)]
        # A loss or an optimiser may lie beside the model's own modules, but a further block makes it another model.
        modules = {key.partition(".")[0] for key in own}
        extra = [key for key in found if key not in own and key.partition(".")[0] in modules]
        return [key for key in unfit + extra if not key.startswith(head) and not key.endswith("num_batches_tracked")]

    first = next(iter(own))
    prefixes = [key.removesuffix(first) for key in state if f".{key}".endswith(f".{first}")] or [""]
    prefixes.sort(key=lambda prefix: (len(wrong(under(prefix))), not prefix.startswith(("state_dict.", "model."))))
    if unfit := wrong(found := under(prefixes[0])):
        raise InputError(
            f"{path} was made for another model: {len(unfit)} tensors are missing, extra or of another shape, "
            f"such as {unfit[0]}. Check model.name and model.weights."
            + (" A transformer also needs its own data.image_size." if "pos_embedding" in unfit[0] else "")
        )
    fitting = {key: found[key] for key in own if key in found and found[key].shape == own[key].shape}
    words = f" (under '{prefixes[0]}', not '{prefixes[1]}')" if prefixes[1:] and not wrong(under(prefixes[1])) else ""
    if spare := [key for key in found if key not in own and not key.lower().startswith(("aux", head))]:
        words += f", without {console.count(len(spare), 'tensor')} that the model has no place for, such as {spare[0]}"
    return fitting, words


def load_starting_weights(model: nn.Module, path: Path, theirs: Sequence[str] = (), ours: Sequence[str] = ()) -> str:
    """Take every tensor from the file, but for a last layer that was made for other classes. Gives words for that.

    `theirs` are the weights' classes, where those are known.
    """
    found, passed_over = fitting_tensors(model, path)
    own, prefix, words = model.state_dict(), f"{last_layer(model)}.", ""
    head = [key for key in own if key.startswith(prefix)]
    are_named = bool(theirs) and not any(all(map(str.isdigit, names)) for names in (theirs, ours))
    if any(key not in found for key in head) or (are_named and sorted(theirs) != sorted(ours)):
        found, words = (
            {key: found[key] for key in found if key not in head},
            ", with a new last layer for these classes",
        )
    elif are_named and list(theirs) != list(ours):
        places = {name: place for place, name in enumerate(theirs)}
        found |= {key: found[key][[places[name] for name in ours]] for key in head}
        words = ", with the last layer put in the order of these classes"
    elif list(theirs) != list(ours):
        words = ", with their last layer, as it has as many classes and nothing says that they are others"
    model.load_state_dict(own | found)
    return passed_over + words
