"""One record (a JSON value, a table row or a line) to the prompts it holds."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from drafttable_tuner.prompts.model import FileError, Message, Notes, Place, Prompt

_CONVERSATION_KEYS = ("messages", "conversations", "conversation", "turns")
# A record with several of these is read by the first.
PROMPT_KEYS = (*_CONVERSATION_KEYS, "prompt", "prompts", "instruction", "question", "input", "text")
_ENVELOPE_KEYS = ("body", "request", "row")
_SYSTEM_KEYS = ("system", "system_prompt", "instructions")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "function_call", "observation"), "tool"),
}
_TRACE_KEY = re.compile(r"hash|(input|prompt|context|request)_?(len|tok|ids)|token_ids")
_PRINTED_MESSAGES = re.compile(r"""\[\s*\{\s*["'](?:role|content|from)["']\s*:""")
_SURROGATE = re.compile("[\ud800-\udfff]")
NO_TEXT = "this is a trace of lengths, hashes or token ids: it holds no text to send"
NO_NAMES = "expected a prompt, but found a list of values without names"


class _UnusableError(Exception):
    """A well-formed record that cannot be sent. Public data sets have some, so they are skipped."""


@lru_cache(maxsize=256)
def plain_key(key: str) -> str:
    return "_".join(key.lower().replace("-", " ").split())


def is_record(value: object) -> bool:
    """Whether a JSON value is an object that says where its prompt is."""
    return isinstance(value, dict) and _prompt_key(_unwrap(value)) is not None


def has_system_prompt(value: dict[str, object]) -> bool:
    return any(map(_fields(value).get, _SYSTEM_KEYS))


def is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    keys = _fields(value).keys()
    return ("role" in keys or "from" in keys) and ("content" in keys or "value" in keys)


def why_no_prompt(keys: Iterable[str], noun: str) -> str:
    if any(_TRACE_KEY.search(key) for key in keys):
        return NO_TEXT
    return f"found no text to send: expected a {noun} named one of {', '.join(PROMPT_KEYS)}"


def to_prompts(record: object, place: Place, notes: Notes) -> Iterator[Prompt]:
    reader = _Reader(place, notes)
    for fields, key, value in reader.entries(record):
        try:
            if key == "text" and _ROLES.get(str(fields.get("role")).strip().lower(), "user") != "user":
                raise _UnusableError("its role is not the user's")
            yield reader.prompt(fields, key, value)
        except _UnusableError as reason:
            notes.add(f"skipped, as {reason}", place)


def _fields(value: dict[str, object]) -> dict[str, object]:
    return {plain_key(key): item for key, item in value.items()}


def _unwrap(value: dict[str, object]) -> dict[str, object]:
    fields = _fields(value)
    if _prompt_key(fields) is None:
        for key in _ENVELOPE_KEYS:
            if isinstance(inner := fields.get(key), dict):
                return _fields(inner)
    return fields


def _prompt_key(fields: dict[str, object]) -> str | None:
    present = [key for key in PROMPT_KEYS if key in fields]
    given = (key for key in present if _may_hold_prompt(key, fields[key]))
    return next(given, present[0] if present else None)


def _may_hold_prompt(key: str, value: object) -> bool:
    # Merged data sets fill the keys of their other sources with null, and `turns` may be a count.
    if key in _CONVERSATION_KEYS and isinstance(value, str):
        return value.startswith("[")
    return value is not None and not isinstance(value, int)


class _Reader:
    def __init__(self, place: Place, notes: Notes) -> None:
        self._place = place
        self._notes = notes

    def entries(self, record: object) -> Iterator[tuple[dict[str, object], str, object]]:
        """The record's fields, the key of its prompt and the value there, once for each prompt."""
        if isinstance(record, list) and record and not isinstance(record[0], dict | int):
            raise self._error(NO_NAMES)
        fields = _unwrap(record) if isinstance(record, dict) else {"prompt": record}
        key = _prompt_key(fields)
        if key is None:
            if is_message(fields):
                raise self._error("a message stands alone; put each conversation in a list under `messages`")
            raise self._error(why_no_prompt(fields, "key"))
        value = fields[key]
        # pandas writes a column as an object keyed by row number.
        if isinstance(value, dict) and value and all(row.isdigit() for row in value):
            for row, item in value.items():
                yield {k: v.get(row) if isinstance(v, dict) else v for k, v in fields.items()}, key, item
        elif key not in _CONVERSATION_KEYS and isinstance(value, list) and value and isinstance(value[0], str):
            for i, item in enumerate(value):
                columns = {k: v[i] for k, v in fields.items() if isinstance(v, list) and len(v) == len(value)}
                yield fields | columns, key, item
        else:
            yield fields, key, value

    def prompt(self, fields: dict[str, object], key: str, value: object) -> Prompt:
        if key in _CONVERSATION_KEYS and isinstance(value, str) and value.strip():
            value = self._embedded_list(key, value)
        if isinstance(value, list) and value and (key in _CONVERSATION_KEYS or is_message(value[0])):
            messages = self._conversation(key, value)
        else:
            messages = [Message("user", self._text(key, value))]
            if _PRINTED_MESSAGES.match(messages[0].content):
                remark = f"`{key}` is sent as text, though it looks like a conversation; put that under `messages`"
                self._notes.add(remark, self._place)
        if not messages[-1].content.strip():
            raise _UnusableError("the prompt is empty")
        if key == "instruction":  # Alpaca and Dolly keep the text to work on in a second field.
            extra = fields.get("input") or fields.get("context")
            if isinstance(extra, str) and extra.strip():
                messages[-1] = Message("user", f"{messages[-1].content}\n\n{extra}")
        elif key not in _CONVERSATION_KEYS and isinstance(extra := fields.get("context"), str) and extra.strip():
            self._notes.add(f"`context` is not sent; to send it too, rename `{key}` to `instruction`", self._place)
        system = next((text for name in _SYSTEM_KEYS if (text := fields.get(name))), None)
        if isinstance(system, str | list) and messages[0].role != "system":
            messages.insert(0, Message("system", self._text("system", system)))
        # Half an emoji is valid JSON, but no tokenizer takes it.
        if any(not m.content.isascii() and _SURROGATE.search(m.content) for m in messages):
            raise _UnusableError("the text holds half of a Unicode surrogate pair")
        return Prompt(tuple(messages))

    def _embedded_list(self, key: str, cell: str) -> object:
        try:
            if isinstance(value := json.loads(cell), list):
                return value
        except (ValueError, RecursionError):
            pass
        raise self._error(f"`{key}` is not a JSON list")

    def _conversation(self, key: str, turns: list[object]) -> list[Message]:
        if key == "turns" and isinstance(turns[0], str):
            # Later turns answer a reply that the file does not have.
            return [Message("user", turns[0])]
        spoken: list[tuple[str, object]] = []
        for number, turn in enumerate(turns, 1):
            fields = _fields(turn) if isinstance(turn, dict) else {}
            speaker = fields.get("role") or fields.get("from")
            role = _ROLES.get(speaker.strip().lower()) if isinstance(speaker, str) else None
            if role is None:
                raise self._error(f"message {number} needs a role of system, user, assistant or tool")
            if role == "tool" or fields.get("tool_calls") or fields.get("function_call"):
                self._notes.add("the conversation was cut before its first tool call", self._place)
                break
            if "content" not in fields and "value" not in fields:
                raise self._error(f"message {number} has no `content` or `value`")
            spoken.append((role, fields.get("content", fields.get("value"))))
        while spoken and spoken[-1][0] != "user":
            spoken.pop()
        if not spoken:
            raise _UnusableError("the conversation has no user message")
        return [Message(role, self._text("content", content)) for role, content in spoken]

    def _text(self, key: str, value: object) -> str:
        if isinstance(value, str):
            return value
        if value is None:
            return ""
        if isinstance(value, list):
            # vLLM joins the parts in the same way for a chat template that takes a string.
            return "\n".join(self._part(key, part) for part in value)
        kind = "an object" if isinstance(value, dict) else "a number or a boolean"
        raise self._error(f"`{key}` is {kind}: it holds no text to send")

    def _part(self, key: str, part: object) -> str:
        if isinstance(part, str):
            return part
        if isinstance(part, int):
            raise self._error(NO_TEXT)
        fields = _fields(part) if isinstance(part, dict) else {}
        if isinstance(text := fields.get("text"), str):
            return text
        if fields.get("type") in (None, "text", "input_text"):
            raise self._error(f"a part of `{key}` has no `text`")
        raise _UnusableError("the prompt holds an image, audio or another part that is not text")

    def _error(self, cause: str) -> FileError:
        return FileError(cause, self._place)
