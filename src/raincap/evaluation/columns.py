"""Rows of cells as aligned text, or as Markdown."""

import re

Table = list[list[str]]  # The first row is the header.

_MARKUP = re.compile(r"[\\|<`*&]|(?<=\])\(")


def text_table(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def markdown_table(table: Table) -> str:
    rows = [[_MARKUP.sub(r"\\\g<0>", cell) for cell in row] for row in table]
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def without_empty_columns(table: Table) -> Table:
    used = [column for column in zip(*table, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*used, strict=True)]
