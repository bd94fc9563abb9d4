"""Packed attention in bf16, beside the stock model in fp32 on padded rows."""

import copy

import numpy as np
import pytest
import torch

from benchmarks.kit import DEVICE, ON_GPU
from tests.support import tiny_models
from trainlane.tasks.causal_lm import attention, models
from trainlane.tasks.causal_lm.documents import Documents, collate
from trainlane.tasks.causal_lm.network import Network

# On both sides of the kernel's blocks of 128.
LENGTHS = (1500, 2, 129, 127, 700, 33) if ON_GPU else (40, 2, 17)


@pytest.mark.parametrize(
    ("kind", "width", "key_heads", "options"),
    [
        ("llama", 64, 2, {}),
        ("llama", 128, 4, {}),
        ("mistral", 256, 2, {"sliding_window": 5}),  # so narrow that one key too many shows
        ("gemma2", 64, 2, {"sliding_window": 20, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 2.0}),
    ],
)
def test_a_pack_has_the_loss_and_gradient_of_padded_rows(
    tmp_path, monkeypatch, record_property, kind, width, key_heads, options
):
    shape = {"head_dim": width, "num_key_value_heads": key_heads, "max_position_embeddings": 2048} | options
    # Larger weights than the usual make attention sharp, so that a token in the wrong place shows.
    folder = tiny_models.make(tmp_path, kind, initializer_range=0.1, **shape)
    stock = models.load(folder, trusted=False).requires_grad_(True).to(DEVICE)
    network, calls, kernel = Network(copy.deepcopy(stock), max(LENGTHS)), [], attention._in_one_kernel
    monkeypatch.setattr(attention, "_in_one_kernel", lambda *given: calls.append(given[3]) or kernel(*given))

    chance = np.random.default_rng(0)
    rows = [chance.integers(2, 300, length) for length in LENGTHS]
    batch = collate(np.hstack([[ids, np.r_[-100, ids[1:]], np.arange(len(ids))] for ids in rows]))
    pack = Documents.of(
        {name: tensor if name.startswith("cpu_") else tensor.to(DEVICE) for name, tensor in batch.items()}
    )
    with torch.autocast(DEVICE, torch.bfloat16):
        ours = network(pack) / len(pack.targets)
    assert network.packs and network.chunks
    has_kernel = ON_GPU and kind != "gemma2"  # it has no soft cap
    assert sum(call is pack for call in calls) == (stock.config.num_hidden_layers if has_kernel else 0)

    stock.set_attn_implementation("eager")
    ids = pack.padded()
    mask = torch.arange(ids.shape[1], device=DEVICE) < pack.cu_seqlens.diff()[:, None]
    expected = stock(input_ids=ids, attention_mask=mask, labels=ids.where(mask, -100), use_cache=False).loss
    found, wanted = (
        torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(model.parameters()))])
        for loss, model in ((ours, network), (expected, stock))
    )
    record_property("distance", distance := float((found - wanted).norm() / wanted.norm()))
    assert ours.item() == pytest.approx(expected.item(), 0.005) and distance < 0.05
