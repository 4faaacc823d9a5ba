"""Rows of text as a table, for a terminal or for a notebook."""

import html
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]


def as_text(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_html(rows: Rows, *, caption: str = "", has_header: bool = False) -> str:
    """A table whose first row is its header, or else whose first column names its rows."""
    lines = []
    if caption:
        style = "caption-side: top; text-align: left"
        lines.append(f'<caption style="{style}">{html.escape(caption)}</caption>')
    for number, row in enumerate(rows):
        cells = []
        for column, text in enumerate(row):
            tag = "th" if (number if has_header else column) == 0 else "td"
            cells.append(f'<{tag} style="text-align: left">{html.escape(text)}</{tag}>')
        lines.append(f"<tr>{''.join(cells)}</tr>")
    # The classes keep MathJax from reading text between dollar signs as a formula.
    return "\n".join(['<table class="tex2jax_ignore mathjax_ignore">', *lines, "</table>"])
