"""Tables as plain text, Markdown or CSV."""

import csv
import io
import re

TABLE_FORMATS = ("text", "markdown", "csv")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")


def format_table(rows: list[list[str]], table_format: str) -> str:
    """Format rows, of which the first is the header. Cells stay text in a Markdown viewer and in a spreadsheet.

    Raises:
        ValueError: If `table_format` is not one of `TABLE_FORMATS`.
    """
    if table_format not in TABLE_FORMATS:
        raise ValueError(f"`table_format` must be one of {', '.join(TABLE_FORMATS)}, got {table_format!r}.")
    if table_format == "csv":
        content = io.StringIO()
        csv.writer(content, lineterminator="\n").writerows([map(_escape_formula, row) for row in rows])
        return content.getvalue().removesuffix("\n")
    if table_format == "markdown":
        rows = [[re.sub(r"([\\|<>\[\]*`])", r"\\\1", " ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *body = [list(map(str.ljust, row, widths, strict=True)) for row in rows]
    lines = [header, ["-" * width for width in widths], *body]
    return "\n".join(
        f"| {' | '.join(line)} |" if table_format == "markdown" else "  ".join(line).rstrip() for line in lines
    )


def _escape_formula(cell: str) -> str:
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
