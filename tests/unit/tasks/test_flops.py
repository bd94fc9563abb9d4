"""Model FLOPs, against torch's FlopCounterMode and the published figures."""

import math

import numpy as np
import pytest
import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.support import architectures
from trainlane.settings.sections.model import Lora
from trainlane.tasks.causal_lm import models
from trainlane.tasks.causal_lm.flops import Formula
from trainlane.training.flops import Watcher


def watched(function):
    with Watcher() as watcher:
        function().sum().backward()
    return watcher.total


def by_torch(function):
    with FlopCounterMode(display=False) as counter:
        function().sum().backward()
    return counter


def test_resnet50_takes_three_times_4_1_gmacs():
    with torch.device("meta"):
        model, images = torchvision.models.resnet50(), torch.zeros(2, 3, 224, 224)
    total = watched(lambda: model(images))
    assert total == by_torch(lambda: model(images)).get_total_flops()
    first_layer = 112 * 112 * 64 * 3 * 7 * 7  # the images need no gradient
    assert total / 2 == pytest.approx(2 * (3 * 4.089e9 - first_layer), rel=1e-3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_neither_recomputation_nor_frozen_weights_count(reentrant):
    model, rows = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh()), torch.ones(5, 8)
    model[2].requires_grad_(False)
    assert watched(lambda: checkpoint(model, rows.requires_grad_(), use_reentrant=reentrant)) == (6 + 4) * 5 * 64


def test_grouped_and_transposed_convolutions_and_causal_attention():
    images = torch.ones(1, 8, 6, 6, requires_grad=True)
    assert watched(lambda: nn.Conv2d(8, 8, 3, padding=1, groups=8)(images)) == 6 * 8 * 36 * 9
    assert watched(lambda: nn.ConvTranspose2d(8, 4, 2, stride=2)(images)) == 6 * 36 * 8 * 4 * 4
    attend = functional.scaled_dot_product_attention
    assert watched(lambda: attend(images, images, images)) == 12 * 8 * 36 * 6
    assert watched(lambda: attend(images, images, images, is_causal=True)) == 12 * 8 * 21 * 6


def test_work_that_cannot_be_counted_gives_no_figure():
    assert math.isnan(watched(lambda: nn.Bilinear(4, 4, 4)(torch.ones(2, 4), torch.ones(2, 4))))


def test_a_task_s_own_compiled_code_stays_compiled():
    graphs, layer = [], nn.Linear(8, 8)
    compiled = torch.compile(lambda rows: layer(rows), backend=lambda graph, _: graphs.append(graph) or graph)
    assert watched(lambda: compiled(torch.ones(5, 8))) == 4 * 5 * 64 and len(graphs) == 1


def batch(*lengths, targets=None):
    return {"cpu_lengths": torch.tensor(lengths), "ids": range(sum(lengths)), "targets": range(targets or sum(lengths))}


def tiny(kind, **changes):
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_config(architectures.config_of(kind, **changes), **options)


@pytest.mark.parametrize(
    ("kind", "method"),
    [("llama", "full"), ("llama", "lora"), ("gpt2", "full"), ("qwen2_moe", "full"), ("deepseek_v3", "full")],
)
def test_the_formula_agrees_with_torch_for_a_token_that_attends_to_itself(kind, method):
    """With more, torch counts the masked half of the scores too."""
    model = tiny(kind)
    if method == "lora":
        model = models.unwrapped(models.with_adapters(model, Lora(), []))
        model.enable_input_require_grads()
    counter = by_torch(lambda: model(input_ids=torch.arange(5, 12)[:, None], use_cache=False).logits)
    assert Formula(model)(batch(*[1] * 7)) == pytest.approx(counter.get_total_flops(), rel=1e-3)


@pytest.mark.parametrize("window", [None, 4])
def test_attention_counts_within_documents_and_windows(window):
    formula, lengths = Formula(tiny("mistral", sliding_window=window)), (9, 3)
    masks = (np.tri(length) - np.tri(length, k=-(window or length)) for length in lengths)
    more_pairs = sum(mask.sum() for mask in masks) - sum(lengths)
    assert formula(batch(*lengths)) - formula(batch(*[1] * 12)) == more_pairs * 4 * 12 * 2 * 16  # layers, heads, width


def test_an_8b_model_takes_6n_for_a_token():
    shape = {"vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape))
    formula, head = Formula(model), 128_256 * 4096
    assert formula(batch(1)) == pytest.approx(6 * (8.03e9 - head), rel=1e-3)  # the input's table is only looked up
    assert formula(batch(10)) - formula(batch(10, targets=4)) == 6 * 6 * head


def test_a_4_bit_model_counts_as_the_whole_one(tmp_path):
    pytest.importorskip("bitsandbytes")
    folder, four_bit = architectures.make(tmp_path, "llama"), (torch.device("cpu"), torch.float32)
    loaded = (models.load(folder, trusted=False, four_bit=way) for way in (None, four_bit))
    whole, quantised = (Formula(models.unwrapped(models.with_adapters(model, Lora(), []))) for model in loaded)
    assert quantised(batch(5)) == whole(batch(5)) > 0
