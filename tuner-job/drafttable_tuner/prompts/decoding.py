"""Bytes to text, in one pass and without seeking, so that a pipe reads like a file."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain

from drafttable_tuner.prompts.model import (
    MAX_FILE_BYTES,
    MAX_RECORD_CHARS,
    FileError,
    Notes,
    Place,
    RecordTooLongError,
)

CHUNK_BYTES = 2**18

_SIGNATURES = {
    rb"PAR1[\x00-\x1f]": "a Parquet file",
    rb"ARROW1\x00|\xff\xff\xff\xff": "an Arrow file",
    rb"PK[\x03\x05]": "a zip archive or an Office file such as .xlsx",
    rb"\xd0\xcf\x11\xe0": "an Office file such as .xls",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP": "an image",
    rb"%PDF-": "a PDF document",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY|7z\xbc\xaf|.{257}ustar[ \x00]": "an archive other than plain gzip",
}
# UTF-32 comes first because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
# Nearly any bytes decode as Windows-1252. These give away damaged UTF-8, or another code page.
_NOT_WESTERN = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80|\xf0\x9f|(?:[\x80-\xff](?<![\x85\x97\xa0])){5}")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_SAVE_AS_TEXT = "save the prompts as JSON Lines, CSV or plain text"


def text_chunks(file: io.BufferedReader, notes: Notes) -> Iterator[str]:
    """The file's text in pieces, with every line ending turned into a line feed."""
    chunks = _byte_chunks(file)
    head = next(chunks, b"")
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            raise FileError(f"this is {kind}; {_SAVE_AS_TEXT}")
    decoder = _Decoder(_evident_encoding(head), notes)
    text = decoder.decode(head).lstrip("\ufeff")
    if len(_CONTROL.findall(text)) > 2 + len(text) // 50:
        raise FileError(f"this is binary data; {_SAVE_AS_TEXT}")
    yield text
    for chunk in chain(chunks, [b""]):
        yield decoder.decode(chunk)


def split_lines(chunks: Iterable[str]) -> Iterator[str]:
    """Lines with their ends. `str.splitlines` would also cut a prompt at a form feed or U+2028."""
    rest, number = "", 1
    for chunk in chunks:
        lines = (rest + chunk).split("\n")
        if len(lines[0]) > MAX_RECORD_CHARS:
            raise RecordTooLongError(Place(number))
        rest = lines.pop()
        number += len(lines)
        # Files joined with `cat` keep their byte order marks.
        yield from (line.lstrip("\ufeff") + "\n" for line in lines)
    if rest := rest.strip("\ufeff\x1a"):  # Ctrl-Z ends a file joined by `copy` on Windows.
        yield rest


def check_size(size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise FileError(f"the file is larger than the limit of {MAX_FILE_BYTES >> 30} GiB; give a part of it")


def _byte_chunks(file: io.BufferedReader) -> Iterator[bytes]:
    # A pipe promises only one byte to `peek`, and no text begins with this one.
    stream = gzip.GzipFile(fileobj=file) if file.peek(1)[:1] == b"\x1f" else file
    size_bytes = 0
    try:
        while chunk := stream.read(CHUNK_BYTES):
            size_bytes += len(chunk)
            check_size(size_bytes)
            yield chunk
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise FileError("the gzip data is damaged or cut short") from None


def _evident_encoding(head: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if len(head) % 2 or b"\0" not in head:
        return None
    # Text with a stray NUL still reads well as UTF-8; UTF-16 does not.
    as_utf8 = head.decode("utf-8", "replace")
    if len(_CONTROL.findall(as_utf8)) + as_utf8.count("\ufffd") <= len(head) // 8:
        return None
    # In any script, only the right byte order shows line ends, spaces or Latin letters.
    little, big = (len(re.findall("[\r\n a-z]", head.decode(e, "replace"))) for e in ("utf-16-le", "utf-16-be"))
    if max(little, big) <= max(2 * min(little, big), len(head) // 1000):
        return None
    return "utf-16-le" if little > big else "utf-16-be"


class _Decoder:
    """With no evident encoding, chooses UTF-8 or Windows-1252 at the first chunk that is not ASCII."""

    def __init__(self, encoding: str | None, notes: Notes) -> None:
        self._encoding = encoding
        self._decoder = codecs.getincrementaldecoder(encoding or "utf-8")()
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)
        self._notes = notes
        self._line = 1

    def decode(self, chunk: bytes) -> str:
        """An empty chunk ends the file."""
        text = self._newlines.decode(self._characters(chunk), final=not chunk)
        if (position := text.find("\0")) >= 0:
            raise FileError(f"a NUL byte marks binary data; {_SAVE_AS_TEXT}", self._place(text[:position]))
        self._line += text.count("\n")
        return text

    def _characters(self, chunk: bytes) -> str:
        if self._encoding == "cp1252":
            return self._western(chunk, 0)
        try:
            text = self._decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            place = self._place(error.object[: error.start].decode(self._encoding or "utf-8"))
            if b"\0" in chunk and self._encoding is None:
                raise FileError(f"this is binary data; {_SAVE_AS_TEXT}") from None
            if self._encoding is not None:
                raise FileError(f"the text is not valid {self._encoding.upper()}", place) from None
            self._encoding = "cp1252"
            self._notes.add("not UTF-8, so the file was read as Windows-1252", place)
            return self._western(error.object, error.start)
        if self._encoding is None and not text.isascii():
            self._encoding = "utf-8"
        return text

    def _western(self, chunk: bytes, first_odd_byte: int) -> str:
        text = chunk.decode("cp1252", "replace")
        if foreign := _NOT_WESTERN.search(chunk):
            position = max(foreign.start(), first_odd_byte)
        elif (position := text.find("\ufffd")) < 0:
            return text
        cause = "the text is neither UTF-8 nor Windows-1252 throughout; save the file as UTF-8"
        raise FileError(cause, self._place(text[:position]))

    def _place(self, text_before: str) -> Place:
        return Place(self._line + text_before.count("\n"))
