"""What the user is told of a text dataset."""

import itertools
from collections import Counter

from trainlane.console import count
from trainlane.data.splits import SPLIT_NAMES
from trainlane.data.text.documents import Documents
from trainlane.data.text.sample import IGNORED, Document, TextDetails
from trainlane.data.text.tokenizer import Tokenizer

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


def notes(documents: Documents, details: TextDetails, shown: str) -> list[str]:
    corpus, (name, first) = documents.corpus, next(iter(details.splits.items()))
    how = " through the chat template" if details.chat else ""
    lines = [
        f"{count(first.rows, SPLIT_NAMES[name] + ' row')} ({', '.join(corpus.shape.fields)}){how}: "
        f"{count(first.tokens, 'token')}, {first.targets:,} {'trained on' if name == 'train' else 'scored'}"
        + (f", packed to {details.fill:.1%} of {details.max_seq_length}" if details.packed else "")
    ]
    if documents.divided:
        lines.append(
            f"{count(documents.divided, 'conversation')} became several sequences, "
            "as the template writes an answer differently once other turns follow it"
        )
    if ends := documents.encoder.special.own_ends:
        lines.append(f"the end token that closes {count(ends, 'text')} is their end; data.special_tokens changes that")
    if corpus.whole_files:
        lines.append(f"each of {count(len(corpus.whole_files), 'short file')} is one row; data.sample_by changes that")
    lines += corpus.notes
    for split, size in corpus.sizes.items():
        if size < corpus.available[split]:
            lines.append(f"{size:,} of {corpus.available[split]:,} {SPLIT_NAMES[split]} rows were chosen at random")
    if corpus.unused_fields:
        lines.append(f"fields not used: {', '.join(corpus.unused_fields)}")
    return [*lines, f"a row, with its [[trained part]]: {shown}"]


def _tokens(rows: Counter[str]) -> str:
    listed = ", ".join(f"{token} in {count(number, 'row')}" for token, number in rows.most_common(5))
    return f"the data spells special tokens ({listed}{', ...' if len(rows) > 5 else ''})"


def warnings(documents: Documents, details: TextDetails) -> list[str]:
    corpus, special, chat = documents.corpus, documents.encoder.special, documents.encoder.chat
    lines = corpus.warnings + (sorted(chat.warnings) if chat else [])
    if special.as_text:
        lines.append(f"{_tokens(special.as_text)}, which stay text; data.special_tokens=tokens makes them tokens")
    if special.as_tokens:
        fix = "data.special_tokens=text keeps them text" if special.can_spell else "this tokenizer cannot spell them"
        lines.append(f"{_tokens(special.as_tokens)}, which become those tokens; {fix}")
    for split, counts in details.splits.items():
        if split != "train" and (seen := documents.seen_in_training(split)):
            lines.append(
                f"the training rows include {seen:,} of {count(counts.rows, SPLIT_NAMES[split] + ' row')}, "
                f"so the {SPLIT_NAMES[split]} flatters the model; remove the duplicates"
            )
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
