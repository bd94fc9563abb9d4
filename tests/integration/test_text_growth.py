"""Long conversations, long documents, and chat templates that run away."""

import multiprocessing
import random

import pytest
from transformers import PreTrainedTokenizerFast

from tests.integration.test_text_shards import documents, marked
from tests.support import tiny_models
from tests.support.tiny_models import CHAT_TEMPLATE, END, write_rows
from trainlane.data.shards.store import Dataset
from trainlane.data.sources import Source
from trainlane.data.text import prepare
from trainlane.data.text.encode import encode_prompt
from trainlane.data.text.sample import TextDetails
from trainlane.data.text.tokenizer import load_tokenizer
from trainlane.errors import InputError
from trainlane.settings import load

NUMBERED = CHAT_TEMPLATE.replace("<{{ message.role }}>", "{{ loop.index }}<{{ message.role }}>").replace(
    "<assistant>", "{{ messages|length + 1 }}<assistant>"
)
# Each question is marked by how many there were before, which no excerpt can tell.
TALLIED = CHAT_TEMPLATE.replace("{{ message.content }}", "{{ '|' * (loop.index0 // 8) }}{{ message.content }}")
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{{ 1 }}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny_models.make_tokenizer(folder := tmp_path_factory.mktemp("model"))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


@pytest.fixture
def shard(tmp_path_factory, model):
    """The one document that a row becomes, or `several`."""

    def shard(row, template="", folder=model, *, several=False):
        source, into = tmp_path_factory.mktemp("rows"), tmp_path_factory.mktemp("shards")
        write_rows(source / "train.jsonl", [row])
        write_rows(source / "test.jsonl", [{name: value[:2] for name, value in row.items()}])
        settings = load(
            "lora", ["data.max_seq_length=4000000", "data.special_tokens=tokens"], {"data.chat_template": template}
        )
        found = list(documents(Dataset(into, prepare.write(Source(source, ""), settings, folder, into), False)))
        assert several or len(found) == 1
        return found if several else found[0]

    return shard


def conversation(count):
    return [{"role": ("user", "assistant")[n % 2], "content": f"{n % 3} fox"} for n in range(count)]


def expected(messages, before=lambda number: "", inside=lambda number: ""):
    parts = []
    for number, message in enumerate(messages):
        text = f"{inside(number)}{message['content']}{END}"
        is_trained = message["role"] == "assistant" and message.get("weight") != 0
        parts.append(f"{before(number)}<{message['role']}>\n" + (f"[{text}]" if is_trained else text))
    return "\n".join(parts)


def counted(monkeypatch, method, measure):
    """The sum and the largest of the measures of a tokenizer method's first argument, in any process."""
    counts, original = multiprocessing.Array("q", 2), getattr(PreTrainedTokenizerFast, method)

    def counting(tokenizer, first, *arguments, **options):
        counts[:] = counts[0] + measure(first), max(counts[1], measure(first))
        return original(tokenizer, first, *arguments, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, method, counting)
    return counts


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, NUMBERED], ids=["plain", "numbered"])
def test_ten_times_the_messages_take_about_ten_times_the_rendering(shard, model, monkeypatch, template):
    rendered, work = counted(monkeypatch, "apply_chat_template", len), []
    for count in (50, 500):
        rendered[0], messages = 0, conversation(count)
        messages[31]["weight"] = 0
        found = marked(load_tokenizer(model), shard({"messages": messages}, template))
        assert found == expected(messages, lambda number: number + 1 if template == NUMBERED else "")
        work.append(rendered[0])
    assert work[1] < 12 * work[0]


def test_a_long_chain_of_tool_calls_repeats_neither_its_history_nor_its_long_prompt(shard, model, monkeypatch):
    rendered = counted(monkeypatch, "apply_chat_template", lambda messages: len(str(messages)))
    messages = conversation(2)
    for number in range(200):
        call = {"role": "assistant", "content": f"call {number}", "tool_calls": [{"name": "f", "arguments": {}}]}
        messages += [{"role": "tool", "content": "quick"}, call]
    messages[2:2] = [{"role": "user", "content": "dog " * 100_000}]
    calls = "{% for call in message.tool_calls %}{{ call.function|tojson }}{% endfor %}"
    template = CHAT_TEMPLATE.replace("{{ message.content }}", calls + "{{ message.content }}")
    found = marked(load_tokenizer(model), shard({"messages": messages}, template))
    assert found == expected(
        messages, inside=lambda number: '{"name": "f", "arguments": {}}' * ("tool_calls" in messages[number])
    )
    assert rendered[0] < 150 * len(str(messages))


def test_a_template_that_hides_a_late_answer_is_refused(shard):
    template = CHAT_TEMPLATE.replace("message.content", "'hidden' if loop.index == 40 else message.content")
    with pytest.raises(InputError, match=r"message 40 .* changes or leaves out its text"):
        shard({"messages": conversation(60)}, template)


def test_a_late_turn_that_the_template_rewrites_has_a_sequence_of_its_own(shard, model):
    messages, change = conversation(60), "message.content + ('!' if loop.last and message.content == 'new' else '')"
    messages[40]["content"] = "new"
    found = shard({"messages": messages}, CHAT_TEMPLATE.replace("message.content", change), several=True)
    context = [message | {"weight": 0} for message in messages]
    assert {marked(load_tokenizer(model), document) for document in found} == {
        expected([*context[:40], messages[40] | {"content": "new!"}, messages[41]]),
        expected([*messages[:41], context[41], *messages[42:]]),
    }


def test_a_template_that_needs_the_whole_history_works_up_to_a_limit(shard, model):
    found = marked(load_tokenizer(model), shard({"messages": conversation(80)}, TALLIED))
    assert found == expected(conversation(80), inside=lambda number: "|" * (number // 8))
    with pytest.raises(InputError, match=r"line 1 has 1,002 messages. The limit is 1,000 .* Split"):
        shard({"messages": conversation(1002)}, TALLIED)


def test_a_message_that_nests_too_deeply_is_refused(shard):
    messages = conversation(2)
    for _ in range(400):
        messages[1]["extra"] = [messages[1].get("extra")]
    with pytest.raises(InputError, match="line 1 nests lists and objects deeper than the limit of 128"):
        shard({"messages": messages}, CHAT_TEMPLATE)


def long_text():
    chance = random.Random(0)
    words = ["The ", "quick ", "answer", "\n", " ", "é", "猫", "12", END]
    return "".join(chance.choice(words) * chance.choice([1, 1, 2, 700]) for _ in range(1100)).strip() + "."


@pytest.mark.parametrize("shape", ["text", "prompt", "response", "message"])
def test_a_long_document_is_tokenised_in_parts_with_the_ids_of_the_whole(shard, model, monkeypatch, shape):
    text, tokenizer = long_text(), load_tokenizer(model)
    messages = [*conversation(2), {"role": "user", "content": text}, {"role": "assistant", "content": "dog"}]
    row, shown = {
        "text": ({"text": text}, None),
        "prompt": ({"prompt": text, "response": "dog"}, f"{text}\n[dog{END}]"),
        "response": ({"prompt": "dog", "response": text}, f"dog\n[{text}{END}]"),
        "message": ({"messages": messages}, expected(messages)),
    }[shape]
    ids = tokenizer.encode(shown.replace("[", "").replace("]", "") if shown else text + END)
    given = counted(monkeypatch, "__call__", lambda texts: sum(map(len, texts)))
    document = shard(row, CHAT_TEMPLATE if shape == "message" else "")
    assert given[1] < 200_000 < len(text) / 2
    assert document[0].tolist() == ids
    assert marked(tokenizer, document) == shown if shown else document[1, 1:].tolist() == ids[1:]


def tokenizer_folder(folder, backend):
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END).save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


def test_one_endless_word_keeps_its_ids_where_the_tokenizer_puts_a_space_first(shard, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {token: number for number, token in enumerate(["▁", "a", "▁a", "aa", "aaaa"])}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "a"), ("aa", "aa")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    text = "a" * 1_100_003
    assert (
        shard({"text": text}, folder=tokenizer_folder(tmp_path, backend))[0, :-1].tolist() == backend.encode(text).ids
    )


def test_a_stretch_that_cannot_be_tokenised_in_parts_is_refused(shard, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    backend = Tokenizer(models.WordLevel({"a": 0, "?": 1}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    folder = tokenizer_folder(tmp_path, backend)
    assert (
        shard({"text": "a " + "b" * 300_000 + " a" * 150_000}, folder=folder)[0, :-1].tolist() == [0, 1] + [0] * 150_000
    )
    with pytest.raises(InputError, match=r"line 1 has a stretch of over 1,048,576 characters .* Break it up"):
        shard({"text": "b" * 1_100_000}, folder=folder)


RUNAWAYS = {
    "loop": (LOOP, "does not finish within its limit of 2 seconds"),
    "power": ("{{ 9 ** (9 ** 9) }}", "does not finish within"),  # one call to C, while the template is compiled
    "memory": ("{{ (messages[0].role * 10**9)|length }}{{ 1 }}", "needs more than its limit of 512 MiB"),
    "output": ("{{ messages[0].role * 10**6 }}", "writes 4,000,000 characters. The limit is 1,048,576 more"),
}


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_template_that_runs_away_is_stopped_at_its_row(shard, monkeypatch, name):
    template, message = RUNAWAYS[name]
    if name == "memory":  # a virtual machine may take seconds to hand out fresh pages
        monkeypatch.setattr("trainlane.data.text.template.MAX_SECONDS", 60)
    others = multiprocessing.active_children()
    with pytest.raises(InputError, match=f"train.jsonl, line 1: the chat template {message}.* data.chat_template"):
        shard({"messages": conversation(2)}, template)
    assert set(multiprocessing.active_children()) <= set(others)


def test_a_template_that_loops_is_stopped_when_predicting(model):
    details = TextDetails(shape="chat", splits={}, max_seq_length=8, packed=False, fill=1, chat=True)
    tokenizer = load_tokenizer(model, CHAT_TEMPLATE)
    assert tokenizer.decode(encode_prompt(tokenizer, "fox", details)) == f"<user>\nfox{END}\n<assistant>\n"
    with pytest.raises(InputError, match="The prompt: the chat template does not finish"):
        encode_prompt(load_tokenizer(model, LOOP), "fox", details)
