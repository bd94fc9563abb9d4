"""Each short cut through a language model gives what the stock model does."""

import copy
import inspect
import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.attention.varlen
from safetensors.torch import load_file, save_file
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoTokenizer

from tests.support import architectures, tiny_models
from trainlane import console
from trainlane.errors import InputError
from trainlane.settings.sections.model import Lora
from trainlane.tasks.causal_lm import attention, embeddings, experts, loss, models
from trainlane.tasks.causal_lm.documents import Documents, collate
from trainlane.tasks.causal_lm.network import Network

LENGTHS = (31, 3, 17)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_models.make(tmp_path_factory.mktemp("llama"), attention_bias=True)


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    options = {"sliding_window": 4, "head_dim": 256, "initializer_range": 0.05}
    return tiny_models.make(tmp_path_factory.mktemp("mistral"), "mistral", **options)


def rows():
    chance = np.random.default_rng(1)
    for length in LENGTHS:
        ids, places = chance.integers(2, 300, length), np.arange(length)
        yield np.stack([ids, np.where(places > length // 3, ids, -100), places])


def pack(device="cpu"):
    batch = collate(np.hstack(list(rows())))
    return Documents.of({name: tensor.to("cpu" if "cpu_" in name else device) for name, tensor in batch.items()})


def trainable(folder, method, tokens=(), **options):
    torch.manual_seed(0)
    model = models.load(folder, trusted=False)
    if method == "full":
        return model.requires_grad_(True)
    model = models.with_adapters(model, Lora(**options), tokens)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # at zero, it would hide the other matrix's gradient
            torch.nn.init.normal_(parameter, std=0.05)
    return model


def gradient(model, total):
    total.backward()
    return torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.grad is not None])


def stock_loss(model):
    """Of each document on its own."""
    total = 0
    for ids, labels, _ in map(torch.from_numpy, rows()):
        total += model(input_ids=ids[None], labels=labels[None], use_cache=False).loss * (labels != -100).sum()
    return total


def assert_agrees_with_stock(model, tolerance=1e-5, device="cpu", dtype=None):
    stock, network = copy.deepcopy(model), Network(model, 64, verbose=True).to(device)
    stock.set_attn_implementation("eager")
    with torch.autocast(device, dtype, enabled=dtype is not None):
        ours = network(pack(device))
    expected = stock_loss(stock)
    assert ours.item() == pytest.approx(expected.item(), tolerance)
    found, wanted = gradient(model, ours), gradient(stock, expected)
    assert (found - wanted).norm() < tolerance * wanted.norm()
    with torch.no_grad(), torch.autocast(device, dtype, enabled=dtype is not None):
        assert network(pack(device), each=True).sum().item() == pytest.approx(expected.item(), tolerance)
    return network


@pytest.mark.parametrize(
    ("architecture", "method", "options", "obstacle", "chunks"),
    [
        ("llama", "lora", {"attention_bias": True}, "", True),
        ("llama", "full", {"attention_bias": True, "tie_word_embeddings": True}, "", True),
        ("gpt2", "lora", {}, "", True),
        ("gpt2", "full", {}, "", True),
        ("phi", "full", {}, "", True),  # its head has a bias
        ("granite", "lora", {"logits_scaling": 4.0}, "", True),
        ("mistral", "lora", {"sliding_window": 16}, "", True),
        ("bloom", "lora", {}, "no attention that can be kept within documents", True),
    ],
)
def test_a_pack_has_the_loss_and_gradient_of_its_documents(
    tmp_path, monkeypatch, architecture, method, options, obstacle, chunks
):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 20 * 320)
    said = []
    with console.sent_to(said.append):
        network = assert_agrees_with_stock(trainable(tiny_models.make(tmp_path, architecture, **options), method))
    assert (network.packs, network.chunks) == (not obstacle, chunks)
    warnings = [event.text for event in said if event.kind == "warning"]
    assert len(warnings) == bool(obstacle) and all("unpacked" in text and obstacle in text for text in warnings)


SLIDING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"] * 2}
CAPPED = SLIDING | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.5}


@pytest.mark.parametrize(
    ("kind", "options", "packs"),
    [
        ("gemma2", CAPPED, True),
        ("gemma3_text", SLIDING, True),
        ("qwen2_moe", SLIDING | {"use_sliding_window": True}, True),  # only its masks know of the window
        ("gpt_oss", SLIDING, True),  # it has sinks
        ("cohere2", SLIDING, True),
        ("minicpm3", {}, True),  # it scales the head's input
        ("llama4_text", {"attention_chunk_size": 9}, False),
    ],
)
def test_windows_caps_and_scales_are_those_of_the_stock_model(tmp_path, monkeypatch, kind, options, packs):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 20 * 336)
    model = trainable(architectures.make(tmp_path, kind, initializer_range=0.2, **options), "full")
    network = assert_agrees_with_stock(model, 1e-4)
    assert (network.packs, network.chunks) == (packs, True)


def test_a_window_that_the_self_check_cannot_move_is_not_packed(tmp_path):
    model, said = trainable(tiny_models.make(tmp_path, "mistral", sliding_window=9), "lora"), []

    def own_mask(layer, arguments, options):
        """As a model's own code might: from a window that it noted at the start, and only where that is reached."""
        if (length := arguments[0].shape[1]) > 16:
            mask = torch.zeros(length, length).masked_fill(~attention._visible(length, 9, "cpu"), -torch.inf)
        else:
            mask = torch.full((length, length), -torch.inf).triu(1) if "documents" not in options else None
        return arguments, options | {"attention_mask": None if mask is None else mask[None, None]}

    for block in models.blocks(model):
        block.register_forward_pre_hook(own_mask, with_kwargs=True)
    with console.sent_to(said.append):
        assert not assert_agrees_with_stock(model).packs
    assert "sliding_window of 9 cannot be shown to hold" in said[0].text


def test_a_change_to_only_the_large_logits_is_noticed(llama):
    model = trainable(llama, "full")
    assert loss.scaling_of(model, model.model, pack().ids[None]) == loss.Scaling()
    model.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits.clamp(-40, 40)))
    assert not assert_agrees_with_stock(model).chunks


@pytest.mark.parametrize("lengths", [[900] + [10] * 30, [40, 40, 40], list(range(2, 200, 7)), [5]])
def test_padded_rows_hold_little_more_than_their_tokens(tmp_path, lengths):
    model, seen = trainable(tiny_models.make(tmp_path, "bloom"), "lora"), []
    places = np.concatenate([np.arange(length) for length in lengths])
    documents = Documents.of(collate(np.stack([places % 300, np.where(places, 7, -100), places])))
    network = Network(model, 1024)
    network(pack())
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: seen.append(given[0].shape))
    network(documents)
    assert sum(shape[0] for shape in seen) == len(lengths) and len(seen) <= 4
    assert sum(shape.numel() for shape in seen) <= 1.25 * sum(lengths)


def test_a_model_that_mixes_tokens_outside_attention_is_trained_unpacked(llama):
    model, said = trainable(llama, "lora"), []
    models.blocks(model)[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    with console.sent_to(said.append):
        assert not assert_agrees_with_stock(model).packs
    assert "affected by the one before it" in said[0].text


@pytest.mark.parametrize("tied", [False, True])
def test_trained_tokens_get_the_stock_gradient_from_a_head_in_chunks(tmp_path, tied):
    model = trainable(tiny_models.make(tmp_path, tie_word_embeddings=tied), "lora", pack().targets[:3].tolist())
    assert sum("trainable_tokens" in name for name, _ in model.named_parameters()) == 2 - tied
    assert assert_agrees_with_stock(model).chunks


def test_disabling_the_adapter_gives_the_base_model(llama):
    tokens = pack().targets[:3].tolist()
    network = Network(trainable(llama, "lora", tokens), 64)
    for name, parameter in network.named_parameters():
        parameter.data += "trainable_tokens" in name
    base, adapted = stock_loss(models.load(llama, trusted=False)).item(), network(pack()).item()
    with network.model.disable_adapter():
        assert network(pack()).item() == pytest.approx(base, 1e-6)
    assert network(pack()).item() == adapted != pytest.approx(base, 1e-3)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "granitemoe"])
def test_the_load_balancing_loss_is_that_of_transformers_for_each_document(tmp_path, kind):
    model = trainable(architectures.make(tmp_path, kind, router_aux_loss_coef=0.7, initializer_range=0.3), "lora")
    stock, network = (
        copy.deepcopy(model),
        Network(model, 64, balancing=experts.balancing_coefficient(model.base_model.model)),
    )
    expected = 0
    for ids, labels, _ in map(torch.from_numpy, rows()):
        output = stock(input_ids=ids[None], labels=labels[None], output_router_logits=True, use_cache=False)
        expected += output.loss * (labels != -100).sum()
    ours = network(pack(), with_balancing=True)
    assert ours.item() == pytest.approx(expected.item(), 1e-5)
    assert network(pack()).item() == pytest.approx(stock_loss(stock).item(), 1e-5)  # as it is evaluated
    found, wanted = gradient(model, ours), gradient(stock, expected)
    assert (found - wanted).norm() < 1e-4 * wanted.norm()


def test_a_model_that_gives_no_router_logits_trains_without_that_loss_and_says_so(tmp_path, capsys):
    model = trainable(architectures.make(tmp_path, "mixtral"), "lora")
    network = Network(model, 64, balancing=0.7, verbose=True)
    network.core.base_model.register_forward_hook(lambda _, __, output: setattr(output, "router_logits", None))
    assert network(pack(), with_balancing=True).item() == pytest.approx(network(pack()).item())
    assert "without the load-balancing loss" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("kind", "wanted", "adapted"),
    [
        ("falcon_h1", [], "down_proj gate_proj in_proj k_proj o_proj q_proj up_proj v_proj"),
        ("qwen3_moe", [], "down_proj gate_up_proj k_proj o_proj q_proj v_proj"),
        ("qwen3_moe", ["q_proj"], "q_proj"),
        ("mixtral", ["w1", "w3"], "gate_up_proj"),
        ("mistral3", ["q_proj"], "q_proj"),
    ],
)
def test_adapters_go_to_the_language_model_but_not_its_routers(tmp_path, kind, wanted, adapted):
    model = trainable(architectures.make(tmp_path, kind), "lora", target_modules=wanted)
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}
    assert {getattr(layer, "parameter_name", name.split(".")[-1]) for name, layer in layers.items()} == {
        *adapted.split()
    }
    assert not any("vision" in name for name in layers)


def test_only_rows_that_do_not_set_a_token_apart_count_as_untrained_or_start_anew(llama):
    model, tokenizer = models.load(llama, trusted=False), AutoTokenizer.from_pretrained(llama)
    weight = model.lm_head.weight
    weight += 0.05  # a trained model's mean is not zero
    weight[5], weight[6], weight[7:10], weight[10] = 0, weight.mean(0), weight[20], weight[21]
    before, found = weight.clone(), embeddings.untrained(model, tokenizer, range(8))
    assert found == [5, 6, 7] and embeddings.untrained(model, tokenizer, [10, 11, 999]) == [10]
    embeddings.set_apart(model, [4, *found, 10])
    assert (weight != before).any(1).nonzero().flatten().tolist() == found
    assert not embeddings.untrained(model, tokenizer, found)


def test_dropout_reaches_only_the_adapters(llama):
    stock = trainable(llama, "lora", dropout=0.5).train()
    fused, ids, found = Network(copy.deepcopy(stock), 64).model, pack().ids[None], []
    for model in (stock, fused):
        torch.manual_seed(1)
        found.append(gradient(model, model(input_ids=ids, labels=ids).loss))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("short", [512, 0])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_bf16_stays_close_to_fp32(request, monkeypatch, name, short):
    monkeypatch.setattr(attention, "_SHORT", short)
    assert assert_agrees_with_stock(trainable(request.getfixturevalue(name), "lora"), 0.03, dtype=torch.bfloat16).packs


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_the_gpus_kernel_is_asked_for_causal_attention_within_documents(request, monkeypatch, name):
    """torch's own function is called. Only the GPU kernel under it is a fake."""
    calls = []

    def kernel(query, key, value, starts, _, longest, __, is_causal, scale, window, *rest):
        calls.append((starts.dtype, starts.tolist(), longest, query.dtype))
        parts = zip(*(t.transpose(0, 1).split(starts.diff().tolist(), 1) for t in (query, key, value)), strict=True)
        outputs, (left, right) = [], window
        for part in parts:  # flash attention's rule: query i sees the keys from i - left to i + right
            ahead = torch.arange(part[0].shape[1]) - torch.arange(part[0].shape[1])[:, None]
            mask = (ahead <= right) & ((ahead >= -left) | (left < 0))
            outputs.append(functional.scaled_dot_product_attention(*part, mask, scale=scale, enable_gqa=True))
        return torch.cat(outputs, 1).transpose(0, 1), None, None

    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", kernel)
    known = set(inspect.signature(torch.nn.attention.varlen.varlen_attn).parameters)  # torch 2.11 has no enable_gqa
    monkeypatch.setattr(attention, "_kernel_options", lambda *_: known)
    assert assert_agrees_with_stock(trainable(request.getfixturevalue(name), "lora"), 0.03, dtype=torch.bfloat16).packs
    assert calls[-1] == (torch.int32, [0, 31, 34, 51], 31, torch.bfloat16)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_no_pass_uses_an_operation_that_makes_the_host_wait(request, name):
    used = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            used.add(operation)
            return operation(*arguments, **options or {})

    network, documents = Network(trainable(request.getfixturevalue(name), "lora"), 64), pack()
    network(documents)  # the trials, which happen once
    with Watch():
        network(documents).backward()
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert len(used) > 20 and not [operation for operation in used if waiting & set(operation.tags)]


@needs_gpu
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-3), (torch.bfloat16, 0.03)])
def test_a_gpu_agrees_with_the_cpu_and_never_holds_up_the_host(llama, method, dtype, tolerance):
    network = assert_agrees_with_stock(trainable(llama, method), tolerance, "cuda", dtype)
    assert network.packs and network.chunks
    documents = pack("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            total = network(documents)
        total.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_an_unknown_target_module_lists_the_models(llama):
    with pytest.raises(InputError, match=r"no layer 'qproj'.*Did you mean 'q_proj'.*down_proj, gate_proj, k_proj"):
        models.check(llama, ["v_proj", "qproj"])
    with pytest.raises(InputError, match="no layer 'lm_head'"):
        models.check(llama, ["lm_head"])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "bert"}, "not a causal language model"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}, "set model.trust_remote_code=true"),
    ],
)
def test_other_kinds_of_model_are_refused_without_running_their_code(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text("raise SystemExit")
    with pytest.raises(InputError, match=message):
        models.check(tmp_path, [])


def test_a_model_with_missing_or_cut_weights_is_refused(llama, tmp_path):
    file = shutil.copytree(llama, tmp_path / "copy") / "model.safetensors"
    save_file({name: weight for name, weight in load_file(llama / file.name).items() if "lm_head" not in name}, file)
    with pytest.raises(InputError, match=r"lacks 1 of its weights, such as lm_head\.weight"):
        models.load(file.parent, trusted=False)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match="cannot be loaded"):
        models.load(file.parent, trusted=False)
