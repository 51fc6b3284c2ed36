"""Phrases and tables for messages and reports."""

from collections.abc import Sequence
from html import escape


def format_count(count: float, noun: str) -> str:
    """Return text such as "1 epoch" or "1,200 epochs"."""
    return f"{round(count):,} {noun}{'s' * (round(count) != 1)}"


def join_words(words: Sequence[str]) -> str:
    """Return text such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def render_table(rows: Sequence[Sequence[str]]) -> str:
    """Return an HTML table of the text in `rows`, of which the first is the header."""
    lines = (
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for index, row in enumerate(rows)
        for tag in ["td" if index else "th"]
    )
    return "<table>" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table>"
