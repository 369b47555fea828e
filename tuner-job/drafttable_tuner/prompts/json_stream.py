"""Records from JSON of any layout: one a line, pretty-printed, in a list, or in a wrapped list.

The standard decoder runs over a sliding window. Unlike ijson, that gives each record's line, stops
at the record limit in the middle of a string, and has error messages that do not quote the input.
"""

import json
import re
from collections.abc import Iterator

from drafttable_tuner.prompts.model import MAX_RECORD_CHARS, FileError, Place, RecordTooLongError
from drafttable_tuner.prompts.records import NO_NAMES, has_system_prompt, is_message, is_record, plain_key

_LIST_KEYS = frozenset(
    {"prompts", "data", "rows", "items", "records", "examples", "samples", "questions", "requests", "results"}
    | {"train", "validation", "test"}
)
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_DECODER = json.JSONDecoder()
_LONGEST_TOKEN_CHARS = 32  # A number or an escape this near the window's end may only look broken.


def json_records(chunks: Iterator[str]) -> Iterator[tuple[Place, object]]:
    window = _Window(chunks)
    is_first = True
    while opening := window.next_character():
        if opening in "#/`":  # Comments and Markdown fences between records.
            window.skip_line()
            continue
        yield from _list_records(window, is_first) if opening == "[" else _value_records(window)
        window.accept(",")
        is_first = False


def _list_records(window: "_Window", is_first: bool) -> Iterator[tuple[Place, object]]:
    items = _items(window)
    for place, item in items:
        if place.item == 1 and is_message(item):
            yield Place(place.line), _conversation(place, item, items)
        elif isinstance(item, str) and not is_first:  # Rows such as ["question", "answer"].
            raise FileError(NO_NAMES, Place(place.line))
        else:
            yield place, item


def _conversation(place: Place, first: object, rest: Iterator[tuple[Place, object]]) -> list[object]:
    messages, size_chars = [first], 0
    for _, message in rest:
        messages.append(message)
        size_chars += len(str(message))
        if size_chars > MAX_RECORD_CHARS:
            raise RecordTooLongError(place)
    return messages


def _value_records(window: "_Window") -> Iterator[tuple[Place, object]]:
    place = window.place()
    try:
        value, end = window.look(place)
    except RecordTooLongError:
        if window.next_character() != "{":
            raise
    else:
        if not _is_wrapper(value):
            window.move_to(end)
            yield place, value
            return
    found = False
    for record in _wrapped_records(window):
        found = True
        yield record
    if not found:
        raise RecordTooLongError(place)


def _is_wrapper(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    lists = [key for key, item in value.items() if isinstance(item, list) and item and _holds(key, item[0])]
    if not lists:
        return False
    if not is_record(value):
        return True
    if has_system_prompt(value) and all(map(_is_flat, value.values())):
        return False  # It belongs to each of the prompts beside it.
    # A record may carry a list of its own, such as retrieved passages.
    return any(map(_names_prompts, lists))


def _is_flat(value: object) -> bool:
    return not isinstance(value, list) or all(isinstance(item, str) for item in value)


def _names_prompts(key: str) -> bool:
    return plain_key(key) in ("prompts", "conversations")


def _holds(key: str, first: object) -> bool:
    """Whether the list under `key` is a list of records, judging by its first item."""
    if plain_key(key) in _LIST_KEYS:
        return True
    # A content part also has a `text`.
    return isinstance(first, dict) and not is_message(first) and "type" not in first and is_record(first)


def _wrapped_records(window: "_Window") -> Iterator[tuple[Place, object]]:
    window.expect("{")
    while not window.accept("}"):
        key = str(window.take(window.place()))
        window.expect(":")
        if window.next_character() == "[":
            wanted = False
            for place, item in _items(window):
                wanted = _holds(key, item) if place.item == 1 else wanted
                if wanted:
                    yield place, item
        else:
            window.take(window.place())
        if window.next_character() != "}":
            window.expect(",")


def _items(window: "_Window") -> Iterator[tuple[Place, object]]:
    window.expect("[")
    number = 0
    while not window.accept("]"):
        number += 1
        place = window.place(number)
        yield place, window.take(place)
        if window.next_character() != "]":
            window.expect(",")


class _Window:
    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self._text = ""
        self._position = 0
        self._line = 1

    def place(self, item: int | None = None) -> Place:
        return Place(self._line, item)

    def move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def next_character(self) -> str:
        """Skips white space and shows what follows it: nothing at the end of the file."""
        while True:
            if space := _SPACE.match(self._text, self._position):
                self.move_to(space.end())
            if self._position < len(self._text) or not self._extend():
                return self._text[self._position : self._position + 1]

    def skip_line(self) -> None:
        while (end := self._text.find("\n", self._position)) < 0:
            self._position = len(self._text)
            if not self._extend():
                return
        self.move_to(end)

    def accept(self, character: str) -> bool:
        found = self.next_character() == character
        self._position += found
        return found

    def expect(self, character: str) -> None:
        if not self.accept(character):
            cause = f"expecting '{character}'" if self.next_character() else "the file is cut short"
            raise FileError(f"invalid JSON: {cause}", self.place())

    def take(self, place: Place) -> object:
        value, end = self.look(place)
        self.move_to(end)
        return value

    def look(self, place: Place) -> tuple[object, int]:
        """The next value and the position after it, without moving there."""
        self.next_character()
        while True:
            sure_until = len(self._text) - _LONGEST_TOKEN_CHARS
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if error.pos < sure_until and not error.msg.startswith("Unterminated"):
                    raise self._invalid(error, place) from None
                if sure_until - self._position > MAX_RECORD_CHARS:
                    raise RecordTooLongError(place) from None
                if not self._extend():
                    raise self._invalid(error, place) from None
            except (RecursionError, ValueError):
                raise FileError("the JSON is nested too deeply, or a number is too long", place) from None
            else:
                if end - self._position > MAX_RECORD_CHARS:
                    raise RecordTooLongError(place)
                if end < sure_until or not self._extend():
                    return value, end

    def _extend(self) -> bool:
        """Reads on. Doubling what is held keeps the retries on a long record linear."""
        held_chars = len(self._text) - self._position
        wanted_chars = min(held_chars, MAX_RECORD_CHARS - held_chars)
        more = ""
        for chunk in self._chunks:
            more += chunk
            if more and len(more) >= wanted_chars:
                break
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _invalid(self, error: json.JSONDecodeError, place: Place) -> FileError:
        cause = re.sub(r"( starting)? at$", "", error.msg[0].lower() + error.msg[1:])
        if error.pos >= len(self._text.rstrip()):
            cause = "the file is cut short"
        elif cause == "invalid control character":
            cause = "a string is not closed, or holds a raw tab or line break"
        elif self._text[error.pos] in "]}" and self._text[: error.pos].rstrip().endswith(","):
            cause = "a comma stands before a closing bracket"
        elif (line := self._line + self._text.count("\n", self._position, error.pos)) != place.line:
            cause += f" on line {line}"
        return FileError(f"invalid JSON: {cause}", place)
