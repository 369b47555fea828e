"""Tables: telling one from prose that has commas in it, and reading its rows."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from drafttable_tuner.prompts.model import MAX_RECORD_CHARS, FileError, Notes, Place, RecordTooLongError
from drafttable_tuner.prompts.records import PROMPT_KEYS, plain_key, why_no_prompt

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # Absent from text, so that a lone column keeps its unquoted commas.
_MOST_TITLE_LINES = 10
_ROWS_COMPARED = 20
_IDENTIFIER = re.compile(r"[\w.#/()-]{0,40}")
_COLUMN_NAME = re.compile(r"(?:\S+(?: \S+){0,3})?(?<![?!])")
_DECORATION = re.compile(r":?-{3,}:?|```|")  # Markdown's rules and fences, and empty cells


@dataclass(frozen=True)
class Layout:
    delimiter: str
    header_line: int  # 0 for a single column without a header


def find_layout(lines: list[str], named_table: bool) -> Layout | None:
    """How the table that begins with `lines` is laid out, or None if they are plain text."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    starts = [i for i, line in enumerate(lines) if line.strip(_DELIMITERS + " \n")][:_MOST_TITLE_LINES]
    if not starts:
        return None
    for start in starts:
        for delimiter in (*_DELIMITERS, _ONE_COLUMN):
            if _is_header(lines[start:], delimiter, start == starts[0], named_table):
                return Layout(delimiter, start + 1)
    for start in starts if named_table else starts[:1]:
        for delimiter in _DELIMITERS:
            rows = _first_rows(lines[start:], delimiter)
            if _is_grid(rows, named_table) and (start == starts[0] or _all(_IDENTIFIER, rows[0])):
                raise FileError(why_no_prompt(map(plain_key, rows[0]), "column"), Place(start + 1))
    if named_table and re.fullmatch(r'"?[A-Za-z_]+"?', lines[starts[0]].strip()):
        raise FileError(why_no_prompt([plain_key(lines[starts[0]])], "column"), Place(starts[0] + 1))
    quoted = any(line.startswith('"') for line in lines)
    return Layout(_ONE_COLUMN, 0) if named_table and quoted else None


def table_records(lines: Iterator[str], layout: Layout, notes: Notes) -> Iterator[tuple[Place, object]]:
    title_lines = max(layout.header_line - 1, 0)
    for number, line in enumerate(islice(lines, title_lines), 1):
        if line.strip(_DELIMITERS + " \n") and not line.startswith("sep="):
            notes.add("skipped, as it is above the table's header", Place(number))
    rows = _rows(lines, layout.delimiter, title_lines + 1)
    place, header = next(rows) if layout.header_line else (Place(1), ["prompt"])
    keys = [plain_key(name) for name in header]
    if repeated := [key for key in PROMPT_KEYS if keys.count(key) > 1]:
        raise FileError(f"two columns are named `{repeated[0]}`", place)
    width = max(i for i, key in enumerate(keys, 1) if key)
    for place, cells in rows:
        if cells == header or _all(_DECORATION, cells):  # Joined files repeat the header.
            continue
        if len(cells) < width or any(cells[len(keys) :]):
            raise FileError(
                f"the header has {len(keys)} columns but this row has {len(cells)}; "
                "put double quotes around text that holds the separator or a line break",
                place,
            )
        # A spreadsheet splits a prompt at its unquoted commas, and saves the rest under no name.
        if any(cells[width:]):
            notes.add("text in a column with no name was left out; if it belongs to the prompt, quote it", place)
        yield place, dict(zip(keys, cells, strict=False))


def _is_header(lines: list[str], delimiter: str, is_first: bool, named_table: bool) -> bool:
    rows = _first_rows(lines, delimiter)
    header = [cell.strip() for cell in rows[0]] if rows else []
    if not any(plain_key(name) in PROMPT_KEYS for name in header):
        return False
    if len(header) == 1:
        return delimiter == _ONE_COLUMN and (is_first or named_table)
    if named_table and _all(_IDENTIFIER, header):
        return True
    if f"{delimiter} " not in lines[0]:
        return _same_width(rows) or ((is_first or named_table) and _all(_IDENTIFIER, header))
    # "Text, email or call" is a prompt, though it splits into plausible names.
    is_sentence = header[0].istitle() and header[1].islower()
    return not is_sentence and _all(_COLUMN_NAME, header) and (named_table or _same_width(rows))


def _is_grid(rows: list[list[str]], named_table: bool) -> bool:
    """Whether rows with no known column are a table all the same. Prose has a space after a comma."""
    if not _same_width(rows) or any(cell.startswith(" ") for cell in rows[0]):
        return False
    return named_table or (all(rows[0][1:]) and all(c.isascii() and _COLUMN_NAME.fullmatch(c) for c in rows[0]))


def _same_width(rows: list[list[str]]) -> bool:
    """Most rows are enough: a ragged table must be reported, not read as plain text."""
    return len(rows) > 1 and len(rows[0]) > 1 and 2 * sum(len(r) == len(rows[0]) for r in rows[1:]) >= len(rows)


def _all(pattern: re.Pattern[str], cells: list[str]) -> bool:
    return all(pattern.fullmatch(cell) for cell in cells)


def _first_rows(lines: list[str], delimiter: str) -> list[list[str]]:
    return list(islice(filter(None, csv.reader(lines, delimiter=delimiter)), _ROWS_COMPARED))


def _rows(lines: Iterable[str], delimiter: str, first_line: int) -> Iterator[tuple[Place, list[str]]]:
    place, row_chars = Place(first_line), 0

    def limited() -> Iterator[str]:
        nonlocal row_chars
        for line in lines:
            row_chars += len(line)
            if row_chars > MAX_RECORD_CHARS:
                raise RecordTooLongError(place)
            yield line

    # Without `strict`, one unclosed quote would swallow the rows after it.
    reader = csv.reader(limited(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield place, [cell.strip() for cell in cells]
            place, row_chars = Place(first_line + reader.line_num), 0
    except csv.Error:
        cause = "a quoted cell is not closed, or text follows it; write a quote inside a cell twice"
        raise FileError(cause, place) from None
