"""Language models with random weights, small enough to train in a test and made without the network."""

from pathlib import Path

from benchmarks.random_models import END, make, make_tokenizer, write_rows

__all__ = ["CHAT_TEMPLATE", "END", "counting", "make", "make_tokenizer", "write_rows"]

# Like most published templates, it has no {% generation %} marks, and text follows each end token.
CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>\n{{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>\n{% endif %}"
)


def counting(folder: Path, count: int = 40) -> Path:
    """Prompts with responses of very uneven length, and seven held out."""
    words = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
    rows = [{"prompt": f"Count {n}", "response": " ".join(words[: n * 7 % 10 + 1])} for n in range(count + 7)]
    write_rows(folder / "train.jsonl", rows[:count])
    write_rows(folder / "test.jsonl", rows[count:])
    return folder
