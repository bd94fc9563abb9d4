"""The verdict and tables as text for a terminal."""

import textwrap
from collections.abc import Sequence

from trainlane.redaction import redact
from trainlane.report.words import Statement, Table, printable

_WIDTH = 110
_CELL = 48


def statements(found: Sequence[Statement]) -> str:
    lines = []
    for statement in found:
        lines.append(f"{statement.topic + ':':<11}{statement.headline}")
        for paragraph in f"{statement.text}\n{statement.advice}".splitlines():
            wrapped = textwrap.wrap(paragraph, _WIDTH - 11, break_long_words=False, break_on_hyphens=False)
            lines += [" " * 11 + line for line in wrapped]
    return printable(redact("\n".join(lines)))


def _cell(text: str) -> str:
    """Two paths often differ only at their ends, so the middle goes."""
    text = " ".join(printable(text).split()) or "-"
    return text if len(text) <= _CELL else f"{text[:15]}...{text[18 - _CELL :]}"


def tables(found: Sequence[Table]) -> str:
    """The tables have the same columns, which are aligned across them."""
    grids = [[list(map(_cell, row)) for row in (table.header, *table.rows) if table.rows] for table in found]
    widths = [max(map(len, column)) for column in zip(*(row for grid in grids for row in grid), strict=True)]
    blocks = []
    for table, grid in zip(found, grids, strict=True):
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in grid]
        blocks.append("\n".join(filter(None, [*lines, table.note])))
    return "\n\n".join(blocks)
