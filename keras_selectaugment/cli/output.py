"""Terminal output. Rich's markup is disabled, because names and paths are user input."""

import os
import re
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
_error_console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def _escape_control_characters(text: str) -> str:
    """Return `text` with control characters escaped, since a file name may contain them."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda code: repr(code[0])[1:-1], text)


def print_lines(*lines: object, is_error: bool = False) -> None:
    """Print each of `lines` to stdout, or to stderr if `is_error`."""
    target = _error_console if is_error else console
    for line in lines:
        target.print(
            _escape_control_characters(os.fsencode(str(line)).decode(errors="backslashreplace"))
        )


def print_table(rows: Sequence[Sequence[str]], title: str | None = None) -> None:
    """Print `rows`, of which the first is the header."""
    table = Table(title=title, box=box.SIMPLE_HEAD)
    for heading in rows[0]:
        table.add_column(_escape_control_characters(heading), overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(_escape_control_characters, row))
    console.print(table, soft_wrap=False)
