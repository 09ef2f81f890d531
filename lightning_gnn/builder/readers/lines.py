"""A text file as blocks of whole UTF-8 lines."""

import codecs
import logging
from collections.abc import Iterator

from lightning_gnn.builder import limits
from lightning_gnn.builder.readers.request import ReadRequest
from lightning_gnn.errors import size_text

log = logging.getLogger(__name__)
_MARKS = {"utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)}
_MARKS |= {"utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)}


def encoding_of(request: ReadRequest) -> str:
    """The spec's; or a byte-order mark's; or UTF-8; or, with a warning, Western European."""
    if request.table.encoding:
        return request.table.encoding
    with request.file.open() as file:
        block = file.read(max(request.chunk_bytes, 4))
        for name, marks in _MARKS.items():
            if block.startswith(marks):
                return name
        if b"\0" in block[:4]:
            raise request.error(
                f"{request.file} begins with zero bytes. If it is UTF-16 without a byte-order "
                "mark, set `encoding: utf-16-le` or `utf-16-be`."
            )
        decoder, has_utf8 = codecs.getincrementaldecoder("utf-8")(), False
        try:
            while block:
                has_utf8 |= not decoder.decode(block).isascii()
                block = file.read(request.chunk_bytes)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            if has_utf8 or not error.object[: error.start].isascii():
                raise  # partly UTF-8, so more likely damaged
            log.warning(
                "%s: %s is not UTF-8, and is read as Latin-1 (Windows-1252). If it is something "
                "else, set `encoding`.",
                request.table.place,
                request.file,
            )
            return "cp1252"
    return "utf-8"


def blocks(request: ReadRequest, encoding: str) -> Iterator[bytes]:
    """Each ends in a line feed, which is the only line ending."""
    decoder = codecs.getincrementaldecoder(encoding)()
    rest: list[str] = []
    size, first, after_return = 0, True, False
    with request.file.open() as file:
        while block := file.read(request.chunk_bytes):
            if not (text := decoder.decode(block)):
                continue
            text = text.removeprefix("\ufeff" if first else "\n" * after_return)
            first, after_return = False, text.endswith("\r")
            if "\r" in text:
                text = text.replace("\r\n", "\n").replace("\r", "\n")
            if end := text.rfind("\n") + 1:
                yield "".join([*rest, text[:end]]).encode()
                rest, size = [], 0
            rest.append(text[end:])
            if (size := size + len(rest[-1])) > limits.RECORD_BYTES:
                limit = size_text(limits.RECORD_BYTES)
                raise request.error(
                    f"{request.file} has a line of over {limit}. Give one row a line."
                )
    if last := "".join(rest) + decoder.decode(b"", final=True):
        yield f"{last}\n".encode()
