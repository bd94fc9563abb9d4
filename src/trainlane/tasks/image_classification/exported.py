"""An image model's folder."""

from pathlib import Path

from safetensors.torch import load_file
from torch import nn

from trainlane.data.images.depth import PixelRange
from trainlane.settings.fields import IMAGE
from trainlane.tasks.image_classification import CONFIG, libraries, models
from trainlane.tasks.image_classification.transforms import Preprocessing
from trainlane.workspace.records import Record

RECORD = "trainlane.json"  # where config.json is another library's


class Config(Record):
    """What we know of an exported model, beside its weights."""

    task: str = IMAGE
    model: str
    pretrained: bool
    classes: list[str]
    preprocessing: Preprocessing
    pixel_range: PixelRange | None = None  # as which images of more than 8 bits were scaled
    max_side: int | None = None  # to which larger images were shrunk first

    def create(self) -> nn.Module:
        shape = self.preprocessing
        return models.create(self.model, shape.channels, len(self.classes), shape.size, pretrained=self.pretrained)


def read(folder: Path) -> tuple[Config, nn.Module]:
    if (folder / RECORD).exists():
        return Config.load(folder / RECORD), libraries.of(folder).load(folder).eval()
    config = Config.load(folder / CONFIG)
    model = config.create()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return config, model.eval()
