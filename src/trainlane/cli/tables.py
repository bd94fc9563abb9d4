"""Columns of plain text, which read well in a terminal and split well in a script."""

from collections.abc import Sequence

from trainlane.escaping import printable


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], when_empty: str) -> None:
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    print("\n".join(table) if rows else when_empty)
