"""A text file as blocks of whole UTF-8 lines."""

import codecs
import logging
from collections.abc import Iterator

from lightning_gnn.builder import limits
from lightning_gnn.builder.readers.request import ReadRequest
from lightning_gnn.errors import size_text

log = logging.getLogger(__name__)
# UTF-32 comes first, as its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def encoding_of(request: ReadRequest) -> str:
    """Return the encoding that the spec or a byte-order mark states.

    Without either, it is UTF-8 if the file decodes as such, and else Windows-1252, with a warning.
    """
    if request.table.encoding:
        return request.table.encoding
    with request.file.open() as file:
        block = file.read(max(request.chunk_bytes, 4))
        for name, marks in _BYTE_ORDER_MARKS.items():
            if block.startswith(marks):
                return name
        if b"\0" in block[:4]:
            raise request.error(
                f"{request.file} begins with zero bytes. If it is UTF-16 without a byte-order "
                "mark, set `encoding: utf-16-le` or `utf-16-be`."
            )
        decoder = codecs.getincrementaldecoder("utf-8")()
        has_utf8 = False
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
    """Yield the file as UTF-8 blocks of whole lines, with every line ending as a line feed."""
    decoder = codecs.getincrementaldecoder(encoding)()
    pending: list[str] = []  # the pieces of an unfinished line
    pending_size = 0
    is_first = True
    after_return = False
    with request.file.open() as file:
        while block := file.read(request.chunk_bytes):
            text = decoder.decode(block)
            if not text:
                continue
            if is_first:
                text = text.removeprefix("\ufeff")
                is_first = False
            elif after_return:  # the last block may have ended inside "\r\n"
                text = text.removeprefix("\n")
            after_return = text.endswith("\r")
            if "\r" in text:
                text = text.replace("\r\n", "\n").replace("\r", "\n")
            end = text.rfind("\n") + 1
            if end:
                yield "".join([*pending, text[:end]]).encode()
                pending = []
                pending_size = 0
            pending.append(text[end:])
            pending_size += len(text) - end
            if pending_size > limits.RECORD_BYTES:
                limit = size_text(limits.RECORD_BYTES)
                raise request.error(
                    f"{request.file} has a line of over {limit}. Give one row a line."
                )
    last = "".join(pending) + decoder.decode(b"", final=True)
    if last:
        yield f"{last}\n".encode()
