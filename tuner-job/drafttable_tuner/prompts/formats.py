"""Chooses the format once, from the start of the text; a later fault is an error, not a new guess.

Names mislead and pipes have none, so the extension only settles what the content leaves open.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain

from drafttable_tuner.prompts.decoding import split_lines
from drafttable_tuner.prompts.json_stream import json_records
from drafttable_tuner.prompts.model import FileError, Notes, Place
from drafttable_tuner.prompts.records import PROMPT_KEYS, is_record
from drafttable_tuner.prompts.tables import find_layout, table_records

_HEAD_LINES = 200
_KEY = rf"(?:{'|'.join(PROMPT_KEYS)}|body)"
_JSON_OPENING = re.compile(
    rf"""(?:\[\s*)*\{{\s*(?:["'“]|\}}|{_KEY}\s*:|/[/*]|$) | \[\s*(?:["'“]|/[/*]|\[\s*["\d]|$)""",
    re.IGNORECASE | re.VERBOSE,
)
_RECORD_START = re.compile(rf'\s*(?:[\[{{].*?)?"{_KEY}"\s*:', re.IGNORECASE)
_RECORD_END = re.compile(rf'{_KEY}"\s*:\s*["\[{{]', re.IGNORECASE)
_OTHER_FORMATS = {
    r"version https://git-lfs": "a Git LFS pointer; fetch the file it stands for",
    r"<\?xml|<!doctype html|<html": "XML or a web page; save the prompts as JSON Lines, CSV or plain text",
    r"\{\\rtf": "rich text; save it as plain text",
    rf"(?:---\s*)?(?:{_KEY}:\s*\n\s*- |- {_KEY}:|apiVersion:)": "YAML; save the prompts as JSON",
}


def read_records(chunks: Iterator[str], extension: str, notes: Notes) -> Iterator[tuple[Place, object]]:
    head = next(chunks)
    chunks = chain([head], chunks)
    start = head.lstrip()
    for opening, cause in _OTHER_FORMATS.items():
        if re.match(opening, start, re.IGNORECASE):
            raise FileError(f"this is {cause}")
    lines = [line + "\n" for line in head.split("\n", _HEAD_LINES)[:_HEAD_LINES]]
    named_table = extension in (".csv", ".tsv")
    named_json = extension in (".json", ".jsonl", ".ndjson")
    if _opens_as_json(start, named_json):
        return json_records(chunks)
    filled = [line.strip() for line in lines if line.strip()]
    # The first record may be the broken one.
    if any(_RECORD_START.match(line) for line in filled[:2]) and not _is_prose(start):
        return json_records(chunks)
    if layout := find_layout(lines, named_table):
        return table_records(split_lines(chunks), layout, notes)
    if filled and not named_table and _is_json_further_on(filled, named_json):
        return json_records(chunks)
    if named_json or named_table:
        notes.add(
            f"despite its {extension} name, the file was read as plain text, one prompt a line", Place(1)
        )
    return _text_records(chunks)


def _opens_as_json(start: str, named_json: bool) -> bool:
    if _is_prose(start):
        return False
    return bool(_JSON_OPENING.match(start)) or (start.startswith(("[", "{")) and _is_json(start))


def _is_prose(start: str) -> bool:
    """Whether the first line is a JSON value followed by words, such as `["b", "a"] Sort this.`"""
    line = start.partition("\n")[0]
    try:
        value, end = json.JSONDecoder().raw_decode(line)
    except (ValueError, RecursionError):
        return False
    first = value[0] if isinstance(value, list) and value else value
    return not is_record(first) and re.match(r"[^\w\[{\"]*[^\W\d]", line[end:]) is not None


def _is_json_further_on(lines: list[str], named_json: bool) -> bool:
    if all(line.startswith('"') and _is_json(line) for line in lines[: max(len(lines) - 1, 1)]):
        return named_json or _is_json(lines[-1]) or len(lines) > 2
    records = sum(bool(_RECORD_END.search(line)) and line.endswith(("}", "]", ",", "[")) for line in lines)
    if named_json:
        return records > 0 or lines[0].startswith('"') or any(map(_RECORD_START.match, lines))
    return 2 * records > len(lines) > 1 or sum(bool(_RECORD_START.match(line)) for line in lines) > 1


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _text_records(chunks: Iterator[str]) -> Iterator[tuple[Place, object]]:
    for number, line in enumerate(split_lines(chunks), 1):
        if text := line.strip():
            yield Place(number), text
