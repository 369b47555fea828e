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
from drafttable_tuner.prompts.records import PROMPT_KEYS
from drafttable_tuner.prompts.tables import find_layout, table_records

_HEAD_CHARS = 2_000_000
_HEAD_LINES = 200
_KEY = rf"(?:{'|'.join(PROMPT_KEYS)}|body)"
_JSON_OPENING = re.compile(
    rf"""(?:\[\s*)* \{{\s* (?:["'“}}] | {_KEY}\s*: | /[/*] | $)  # an object, even a badly quoted one
       | \[\s* (?:["'“] | /[/*] | \[\s*["\d] | [\[\s]*$)        # a list of strings or of lists""",
    re.IGNORECASE | re.VERBOSE,
)
_RECORD_START = re.compile(rf'\s*(?:[\[{{].*?)?"{_KEY}"\s*:', re.IGNORECASE)
_RECORD_KEY = re.compile(rf'{_KEY}"\s*:', re.IGNORECASE)
# A member of an object, a string in a list, a lone bracket, or a list assigned to a variable.
_PRETTY_PRINTED = re.compile(r'"\w+"\s*:.*|"[^"]*",|[\[\]{}],?|\w+ ?= ?\[')
_PREAMBLE = re.compile(r"\A(?:\s*(?:#|//|```).*\n)*\s*")
_FENCE = re.compile(r"```\w*")
_WORDS = re.compile(r'[^\w"]*[^\W\d]')
_OTHER_FORMATS = {
    r"version https://git-lfs": "a Git LFS pointer; fetch the file it stands for",
    r"<\?xml|<!doctype html|<html": "XML or a web page; save the prompts as JSON Lines, CSV or plain text",
    r"\{\\rtf": "rich text; save it as plain text",
    rf"(?:---\s*)?(?:{_KEY}:\s*\n\s*- |- {_KEY}:|apiVersion:)": "YAML; save the prompts as JSON",
}


def read_records(chunks: Iterator[str], extension: str, notes: Notes) -> Iterator[tuple[Place, object]]:
    head = _head(chunks)
    if not head:
        raise FileError("the file is empty")
    chunks = chain([head], chunks)
    start = _PREAMBLE.sub("", head, count=1)
    for opening, cause in _OTHER_FORMATS.items():
        if re.match(opening, start, re.IGNORECASE):
            raise FileError(f"this is {cause}")
    named_table = extension in (".csv", ".tsv")
    named_json = extension in (".json", ".jsonl", ".ndjson")
    filled = [text for line in _first_lines(start) if (text := line.strip())]
    if filled and _opens_as_json(filled, named_json):
        return json_records(chunks)
    if layout := find_layout(_first_lines(head), named_table):
        return table_records(split_lines(chunks), layout, notes)
    if _is_broken_json(filled, named_json) or (not named_table and _are_json_strings(filled)):
        return json_records(chunks)
    if named_json or named_table:
        notes.add(f"despite its {extension} name, the file was read as plain text", Place(1))
    return _text_records(chunks)


def _head(chunks: Iterator[str]) -> str:
    """Enough text to hold the first line, if that is of any usual length."""
    head = ""
    for chunk in chunks:
        head += chunk
        if "\n" in head.strip() or len(head) > _HEAD_CHARS:
            break
    return head


def _first_lines(text: str) -> list[str]:
    return [line + "\n" for line in text.split("\n", _HEAD_LINES)[:_HEAD_LINES]]


def _opens_as_json(lines: list[str], named_json: bool) -> bool:
    first = lines[0]
    if _is_prose(first):
        return False
    if _JSON_OPENING.match(first) or _RECORD_START.match(first) or first in ("[]", "{}"):
        return True
    return named_json and first[0] in '[{"' and first[-1] in '[]{},"'


def _is_prose(line: str) -> bool:
    """Whether words follow the brackets, as in `["b", "a"] Sort this.`"""
    end = max(line.rfind("]"), line.rfind("}")) + 1
    bracketed, rest = line[:end], line[end:]
    in_string = (bracketed.count('"') - bracketed.count('\\"')) % 2 == 1
    return bool(end and not in_string and not _RECORD_START.match(line) and _WORDS.match(rest))


def _is_broken_json(lines: list[str], named_json: bool) -> bool:
    """Whether JSON follows a start that is damaged, or is something else, such as a title."""
    records = sum(bool(_RECORD_START.match(line)) and line[-1] in '[]{},"' for line in lines)
    fragments = sum(map(_is_json_fragment, lines))
    if named_json:
        return records + fragments > 0
    return records > 1 or 2 * fragments > len(lines) or 2 * records >= len(lines) > 0


def _is_json_fragment(line: str) -> bool:
    if _PRETTY_PRINTED.fullmatch(line):
        return True
    if not line.rstrip(",").endswith(("}", "]")) or '":' not in line:
        return False
    # A prompt may end with some JSON to work on, but that is whole and has other keys.
    return line.count("}") > line.count("{") or _RECORD_KEY.search(line) is not None


def _are_json_strings(lines: list[str]) -> bool:
    # The head may end in the middle of its last line.
    whole = lines[:-1] if len(lines) > 2 else lines
    return bool(lines) and lines[-1][0] == '"' and all(line[0] == '"' and _is_json(line) for line in whole)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _text_records(chunks: Iterator[str]) -> Iterator[tuple[Place, object]]:
    for number, line in enumerate(split_lines(chunks), 1):
        if (text := line.strip()) and not _FENCE.fullmatch(text):
            yield Place(number), text
