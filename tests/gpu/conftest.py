import pytest

from benchmarks import photo_set
from benchmarks.kit import ON_GPU
from tests.support import tiny_models

pytest.register_assert_rewrite("tests.gpu.jobs")


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A folder for each of four classes of JPEGs."""
    return photo_set.class_folders(tmp_path_factory.mktemp("photos"), photo_set.tinted(240, 4), "jpg")


@pytest.fixture(scope="session")
def resnet(photos):
    """A recipe with its overrides, as is `llama`. All batches are whole, so that cuDNN tunes for few shapes."""
    model = ["model.name=resnet18", "data.image_size=224"] if ON_GPU else ["model.name=resnet8", "data.image_size=16"]
    data = [f"data.source={photos}", "data.eval_fraction=0.3", "train.batch_size=16"]
    data += ["data.max_samples=128", "data.max_eval_samples=32"]
    return ["photos", *model, "model.weights=", *data, "train.eval_epochs=0", "train.save_epochs=0"]


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """In bf16, with heads as wide as real ones and shared keys, which decides the GPU's attention kernel."""
    model = tiny_models.make(tmp_path_factory.mktemp("llama"), head_dim=64, dtype="bfloat16")
    data = [f"data.source={tiny_models.counting(tmp_path_factory.mktemp('rows'))}", "data.max_seq_length=64"]
    return ["lora", f"model.name={model}", *data, "train.precision=bf16", "train.eval_epochs=0", "train.save_epochs=0"]
