"""Rows of cells as aligned text, Markdown or LaTeX."""

import re
from collections.abc import Sequence
from typing import Literal

TableFormat = Literal["text", "markdown", "latex", "json"]
Table = list[list[str]]  # The first row is the header.

_MARKUP = re.compile(r"[\\|<`*&~]|(?<=\])\(|(?<![^\W_])_|_(?![^\W_])")
_LATEX = str.maketrans(
    {mark: rf"\{mark}" for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "×": r"$\times$", "−": "$-$"}
)


def text_table(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def markdown_table(table: Table) -> str:
    rows = [[_MARKUP.sub(r"\\\g<0>", cell) for cell in row] for row in table]
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def latex_table(table: Table) -> str:
    """A `tabular` with the rules of booktabs. Columns of numbers are set to the right."""
    header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in table)
    numeric = [all(re.match(r"[-+]?\d|n/a$|$", cell) for cell in column[1:]) for column in zip(*table, strict=True)]
    begin = rf"\begin{{tabular}}{{{''.join('r' if each else 'l' for each in numeric)}}}"
    return "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])


def _latex(cell: str) -> str:
    text = re.sub(r"-(?=-)", "-{}", cell.translate(_LATEX))  # Two hyphens would make a dash.
    text = re.sub(r"(?<![^ \[])-(?=\d)", "$-$", text)
    return "{}" + text if text.startswith(("[", "*")) else text  # The \\ before it would take these for its own.


def document(format: TableFormat, tables: Sequence[Table], notes: Sequence[str], signature: str) -> str:
    """Tables with their notes under them. In LaTeX the notes are comments."""
    if format == "markdown":
        parts = [*map(markdown_table, tables), " ".join(notes).replace("<", "&lt;"), f"`{signature}`"]
    elif format == "latex":
        lines = "\n".join([r"Needs \usepackage{booktabs}.", *notes, signature]).splitlines()
        parts = [*map(latex_table, tables), "\n".join(f"% {line}" for line in lines)]
    else:
        parts = [*map(text_table, tables), "\n".join([*notes, signature])]
    return "\n\n".join(filter(None, parts)) + "\n"


def without_empty_columns(table: Table) -> Table:
    used = [column for column in zip(*table, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*used, strict=True)]
