"""The report as GitHub's Markdown, for a pull request."""

import re
from collections.abc import Iterator, Sequence

from tilegym.bench.report.summary import Section, Table, Text


def render(sections: Sequence[Section]) -> str:
    blocks = []
    for section in sections:
        blocks.append(f"## {_literal(section.title)}")
        for table in section.tables:
            blocks += [f"### {table.title}", table.note, "\n".join(_lines(table))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _lines(table: Table) -> Iterator[str]:
    for cells in (table.header, ["---"] * len(table.header), *table.rows):
        shown = (_literal(cell).replace("|", r"\|") if isinstance(cell, Text) else cell for cell in cells)
        yield f"| {' | '.join(shown)} |"


def _literal(text: Text) -> str:
    """A code span: backslashes would not stop GitHub from linking `@name` or `#1`."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if "`" in text else ""
    return f"{fence}{space}{text}{space}{fence}" if text else ""
