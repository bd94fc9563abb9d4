"""Each answer is trained after the prompt that it has in service, whatever the template does to the rest."""

import pytest

from tests.support.text import CHATML, PROMPT, assistant, byte_tokenizer, chatml, marked, prepared, shown, turns, user
from trainlane.errors import InputError

THINKS_LAST = "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"


def test_the_date_that_a_template_reads_is_fixed(tmp_path):
    template = "{{ strftime_now('%d %b %Y %S') }}" + CHATML
    assert shown(tmp_path, [user("a"), assistant("b")], template) == [
        "26 Jul 2024 00<|in|>user\na<|out|><|in|>assistant\n[b<|out|>]"
    ]


def test_a_prompt_that_opens_a_plan_is_followed_by_the_answer(tmp_path):
    template = CHATML.replace(PROMPT, PROMPT + "<plan>\n")
    assert shown(tmp_path, [user("a"), assistant("b")], template) == [
        "<|in|>user\na<|out|><|in|>assistant\n<plan>\n[b<|out|>]"
    ]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (assistant("b"), "[\n</think>\n\nb<|out|>]"),
        (assistant("b", reasoning_content="why"), "[why\n</think>\n\nb<|out|>]"),
        (assistant("<think>\nwhy\n</think>\n\nb"), "[why\n</think>\n\nb<|out|>]"),
    ],
)
def test_reasoning_that_the_prompt_opens_is_closed(tmp_path, answer, expected):
    template = chatml("{{ m.content.split('</think>')[-1] }}").replace(PROMPT, PROMPT + "<think>\n")
    assert shown(tmp_path, [user("a"), answer], template) == [
        f"<|in|>user\na<|out|><|in|>assistant\n<think>\n{expected}"
    ]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_each_turn_keeps_its_reasoning_where_the_template_keeps_only_the_last(tmp_path, field):
    messages = [user("a"), assistant("b", **{field: "first"}), user("c"), assistant("d", **{field: "second"})]
    assert shown(tmp_path, messages, chatml(THINKS_LAST + "{{ m.content }}")) == [
        "<|in|>user\na<|out|><|in|>assistant\n[<think>first</think>b<|out|>]",
        "<|in|>user\na<|out|><|in|>assistant\nb<|out|><|in|>user\nc<|out|><|in|>assistant\n"
        "[<think>second</think>d<|out|>]",
    ]


def test_a_system_prompt_that_moves_to_the_last_question_is_there_for_each_answer(tmp_path):
    template = chatml("{{ messages[0].content + ' ' if loop.last and m.role == 'user' }}{{ m.content }}")
    messages = [{"role": "system", "content": "rule"}, user("a"), assistant("b"), user("c"), assistant("d")]
    assert shown(tmp_path, messages, template.replace("m in messages", "m in messages[1:]")) == [
        "<|in|>user\na<|out|><|in|>assistant\nb<|out|><|in|>user\nrule c<|out|><|in|>assistant\n[d<|out|>]",
        "<|in|>user\nrule a<|out|><|in|>assistant\n[b<|out|>]",
    ]


def test_an_answer_whose_start_would_merge_with_its_prompt_follows_the_prompts_own_tokens(tmp_path):
    tokenizer = byte_tokenizer(tmp_path, ["<|in|>", "<|out|>"], template=CHATML)
    messages = [user("a"), assistant("\nb"), user("c"), assistant("d")]
    found = [turn for document in prepared(tmp_path, tmp_path, [{"messages": messages}])[1] for turn in turns(document)]
    prompts = [tokenizer.apply_chat_template(messages[:n], add_generation_prompt=True)["input_ids"] for n in (1, 3)]
    assert sorted(found, key=lambda turn: len(turn[0])) == [
        (prompts[0], tokenizer.encode("\nb<|out|>")),
        (prompts[1], tokenizer.encode("d<|out|>")),
    ]


def test_a_sequence_starts_as_the_template_says_and_not_as_the_tokenizer_would(tmp_path):
    for number, template in enumerate([CHATML, "{{ bos_token }}" + CHATML]):
        tokenizer = byte_tokenizer(tmp_path, ["<|in|>", "<|out|>"], template=template, start=True)
        _, (document,) = prepared(tmp_path / str(number), tmp_path, [{"messages": [user("a"), assistant("b")]}])
        assert marked(tokenizer, document).startswith("<s>" * number + "<|in|>")


def test_each_part_of_a_long_text_begins_with_the_start_token(tmp_path):
    tokenizer, text = byte_tokenizer(tmp_path, start=True), "".join(map(chr, range(65, 120)))
    _, parts = prepared(tmp_path, tmp_path, [{"text": text}], max_seq_length=16)
    assert {part[0, 0] for part in parts} == {tokenizer.bos_token_id} and len(parts) == 4
    targets = [token for part in parts for _, target in turns(part) for token in target]
    assert sorted(targets) == sorted(tokenizer.encode(text + "</s>")[1:])


def test_a_rows_arguments_outrank_the_settings(tmp_path):
    template = "{{ mood }} {{ pace }} {{ documents[0].text }}" + CHATML
    row = {"chat_template_kwargs": {"mood": "calm"}, "documents": [{"text": "policy"}]}
    (text,) = shown(
        tmp_path, [user("a"), assistant("b")], template, row, chat_template_kwargs={"mood": "wild", "pace": "slow"}
    )
    assert text.startswith("calm slow policy<|in|>")


def test_a_misspelt_argument_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"'enable_thinkin', which .* does not read"):
        shown(
            tmp_path,
            [user("a"), assistant("b")],
            "{{ enable_thinking }}" + CHATML,
            chat_template_kwargs={"enable_thinkin": 1},
        )


def test_reasoning_is_refused_with_the_switch_where_thinking_is_off(tmp_path):
    template = chatml(THINKS_LAST + "{{ m.content }}")
    template = template.replace(PROMPT, PROMPT + "<think>{{ '</think>' if not enable_thinking }}")
    messages = [user("a"), assistant("b", reasoning_content="why")]
    with pytest.raises(InputError, match=r"turns thinking off.* data.chat_template_kwargs.enable_thinking=true"):
        shown(tmp_path, messages, template)
    (text,) = shown(tmp_path, messages, template, chat_template_kwargs={"enable_thinking": True})
    assert text.endswith("<think>[why</think>b<|out|>]")


def test_an_answer_after_an_answer_holds_nothing_of_the_prompt(tmp_path):
    template = CHATML.replace("<|out|>", "{{ '</s>' if loop.last and m.role == 'assistant' else '<|out|>' }}")
    assert shown(tmp_path, [user("a"), assistant("b"), assistant("c")], template) == [
        "<|in|>user\na<|out|><|in|>assistant\n[b</s>]<|in|>assistant\n[c</s>]"
    ]


def test_an_answer_ends_with_the_end_token_where_the_tokenizer_would_spell_it(tmp_path):
    from tokenizers import AddedToken, Tokenizer, models, normalizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate("▁<>/sab:\n")}, []))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    end = AddedToken("</s>", normalized=True, special=True)
    template = "{% for m in messages %}{{ m.content }}{{ ':' if m.role == 'user' else eos_token }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end, chat_template=template)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert tokenizer.eos_token_id not in tokenizer.encode("b</s>")
    manifest, (document,) = prepared(tmp_path, tmp_path, [{"messages": [user("a"), assistant("b")]}])
    assert list(turns(document)) == [(tokenizer.encode("a:"), [6, tokenizer.eos_token_id])]
    assert manifest.details["stop_ids"] == [tokenizer.eos_token_id]
