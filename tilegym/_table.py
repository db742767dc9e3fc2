"""Plain-text tables for everything that tilegym prints."""

from collections.abc import Iterable, Sequence

_WIDEST = 120  # a longer cell sticks out, or it would add its length to every line


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [min(max(map(len, column)), _WIDEST) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def shortened(text: str, longest: int = 400) -> str:
    """For a text from a file that many lines may repeat."""
    return text if len(text) <= longest else text[: longest - 1] + "…"
