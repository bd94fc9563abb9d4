"""Loading, writing and merging a piece at a time give what transformers and peft give for the whole model."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from tests.support import architectures
from trainlane.errors import TrainlaneError
from trainlane.settings.sections.model import Lora
from trainlane.tasks import deferred, host_memory
from trainlane.tasks.causal_lm import merging, models
from trainlane.tasks.causal_lm.weight_files import WeightFiles

# Tied embeddings, experts that are stacked on loading, and a multimodal model whose weights are renamed.
KINDS = {"llama": {"tie_word_embeddings": True}, "qwen3_moe": {}, "mistral3": {}}


@pytest.fixture(scope="module", params=KINDS)
def base(request, tmp_path_factory):
    made = architectures.make(tmp_path_factory.mktemp("fp32"), request.param, **KINDS[request.param])
    folder = tmp_path_factory.mktemp(request.param)
    models.load(made, trusted=False).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(host_memory, "EXPORT_PIECE", 1)


def stored(folder):
    files = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    if len(files) > 1:
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        assert index["weight_map"] == {name: file for file, weights in files.items() for name in weights}
    return {name: tensor for weights in files.values() for name, tensor in weights.items()}


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_deferred_weights_take_no_memory_and_read_as_loaded_ones(base):
    beats = []
    model = models.load(base, trusted=False, defer=True, report_progress=lambda: beats.append(1))
    weights = dict(model.named_parameters())
    held = {name for name, weight in weights.items() if weight.untyped_storage().nbytes() >= weight.nbytes}
    assert not [name for name in held if ".experts." in name] and len(beats) >= len(weights)
    read = {name: deferred.take_reader(weight)() for name, weight in weights.items()}
    assert_same(read, dict(models.load(base, trusted=False).named_parameters()))


def test_pieces_hold_what_save_pretrained_writes(base, tmp_path, small_pieces):
    model = models.load(base, trusted=False)
    dtypes = {name: weight.dtype for name, weight in model.named_parameters()}
    model.save_pretrained(tmp_path / "whole")
    trained = {name: tensor.float() for name, tensor in model.named_parameters()}
    WeightFiles(model, dtypes).write((model.state_dict() | trained).__getitem__, tmp_path / "pieces")
    assert len(list((tmp_path / "pieces").glob("model-*-of-*.safetensors"))) > 2
    assert_same(stored(tmp_path / "pieces"), stored(tmp_path / "whole"))
    assert_same(type(model).from_pretrained(tmp_path / "pieces").state_dict(), model.state_dict())


def test_merging_weight_by_weight_gives_what_peft_merges(base, tmp_path, small_pieces):
    adapted = models.with_adapters(models.load(base, trusted=False), Lora(), tokens=[5, 7])
    for weight in adapted.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.01)
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    whole = PeftModel.from_pretrained(models.load(base, trusted=False).float(), tmp_path).merge_and_unload()
    whole.save_pretrained(tmp_path / "whole")
    model = models.load(base, trusted=False, defer=True)
    merging.widen(model)
    WeightFiles(model, {}).write(merging.reader(model, tmp_path, lambda: None), tmp_path / "pieces")
    assert_same(stored(tmp_path / "pieces"), stored(tmp_path / "whole"))
    kept = [weight for weight in model.parameters() if weight.untyped_storage().nbytes() > 4]
    assert sum(map(torch.numel, kept)) == adapted.num_parameters(only_trainable=True)


def test_a_weight_that_fp16_cannot_hold_is_refused(tmp_path):
    model = models.load(architectures.make(tmp_path, "llama"), trusted=False)
    model.lm_head.weight[3, 3] = -70000
    with pytest.raises(TrainlaneError, match=r"lm_head\.weight has grown too large for fp16"):
        WeightFiles(model, {"lm_head.weight": torch.float16}).write(model.get_parameter, tmp_path / "out")
