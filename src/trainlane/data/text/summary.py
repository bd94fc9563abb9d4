"""What the user is told of a text dataset."""

import itertools

from trainlane.console import count
from trainlane.data.text.corpus import Corpus
from trainlane.data.text.sample import IGNORED, Document, TextDetails
from trainlane.data.text.tokenizer import Tokenizer

SPLIT_NAMES = {"train": "training", "eval": "evaluation"}
_SHOWN = 60  # characters at each end of a part


def preview(tokenizer: Tokenizer, document: Document) -> str:
    """A document on one line, with its trained parts in double brackets."""
    parts = []
    for trained, run in itertools.groupby(document.T.tolist(), lambda pair: pair[1] != IGNORED):
        text = tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)
        if len(text) > 2 * _SHOWN + 5:
            text = f"{text[:_SHOWN]} ... {text[-_SHOWN:]}"
        text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
        parts.append(f"[[{text}]]" if trained else text)
    return "".join(parts[:4]) + (" ..." if len(parts) > 4 else "")


def notes(corpus: Corpus, details: TextDetails, shown: str) -> list[str]:
    train = details.splits["train"]
    how = " through the chat template" if details.chat else ""
    lines = [
        f"{count(train.rows, 'training row')} ({', '.join(corpus.shape.fields)}){how}: {count(train.tokens, 'token')}, "
        f"{train.targets:,} trained on"
        + (f", packed to {details.fill:.1%} of {details.max_seq_length}" if details.packed else "")
    ]
    if not corpus.layout.eval:
        lines.append(f"the source has no evaluation split, so {count(corpus.available['eval'], 'row')} held out")
    for split, size in corpus.sizes.items():
        if size < corpus.available[split]:
            lines.append(f"{size:,} of {corpus.available[split]:,} {SPLIT_NAMES[split]} rows were chosen at random")
    if corpus.unused_fields:
        lines.append(f"fields not used: {', '.join(corpus.unused_fields)}")
    return [*lines, f"a row, with its [[trained part]]: {shown}"]


def warnings(corpus: Corpus, details: TextDetails) -> list[str]:
    lines = []
    if unused := corpus.layout.unused:
        lines.append(
            f"{count(len(unused), 'file')} not used: {', '.join(unused[:5])}" + (", ..." if len(unused) > 5 else "")
        )
    for split, counts in details.splits.items():
        of = f"of {count(corpus.sizes[split], SPLIT_NAMES[split] + ' row')}"
        if counts.cut:
            lines.append(
                f"{counts.cut:,} {of} cut at {details.max_seq_length} tokens; raise data.max_seq_length to keep the end"
            )
        if counts.dropped:
            lines.append(
                f"{counts.dropped:,} {of} dropped: empty, or with no target in the first "
                f"{details.max_seq_length} tokens"
            )
    return lines
