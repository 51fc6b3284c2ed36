"""Printing. Names and paths are the user's text, so Rich's markup is off."""

import os
import re
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
errors = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def _escape_controls(text: str) -> str:
    """A file's name may hold a terminal's control codes."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda code: repr(code[0])[1:-1], text)


def print_lines(*lines: object, to: Console = console) -> None:
    for line in lines:
        to.print(_escape_controls(os.fsencode(str(line)).decode(errors="backslashreplace")))


def print_table(rows: Sequence[Sequence[str]], title: str | None = None) -> None:
    """Print `rows`, of which the first is the header."""
    table = Table(title=title, box=box.SIMPLE_HEAD)
    for heading in rows[0]:
        table.add_column(_escape_controls(heading), overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(_escape_controls, row))
    console.print(table, soft_wrap=False)
