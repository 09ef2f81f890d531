"""A text file as blocks of whole UTF-8 lines."""

import codecs
import io
from collections import Counter
from collections.abc import Iterator
from functools import partial

import webencodings

from lightning_gnn.builder import limits
from lightning_gnn.builder.readers.request import ReadRequest
from lightning_gnn.errors import size_text

# Well below the limits on a line, so that any line near them spans pieces and is measured.
_PIECE_BYTES = 1 << 20
_VALUE_MARKS = b',;|\t "[{'


def blocks(request: ReadRequest) -> Iterator[bytes]:
    """Yield the file as UTF-8 blocks of whole lines, with every line ending as a line feed."""
    whole_lines: list[bytes] = []
    size = 0
    open_line = _OpenLine(request)
    for piece in _decoded_pieces(request):
        first_end = piece.find(b"\n") + 1
        if not first_end:
            open_line.extend(piece)
            continue
        last_end = piece.rfind(b"\n") + 1
        open_line.extend(piece[:first_end])
        whole_lines += [*open_line.pieces, piece[first_end:last_end]]
        size += open_line.size + last_end - first_end
        open_line = _OpenLine(request)
        open_line.extend(piece[last_end:])
        if size >= request.chunk_bytes:
            yield b"".join(whole_lines)
            whole_lines = []
            size = 0
    if open_line.size:
        whole_lines += [*open_line.pieces, b"\n"]
    if whole_lines:
        yield b"".join(whole_lines)


def _decoded_pieces(request: ReadRequest) -> Iterator[bytes]:
    """Decode by the byte-order mark, else by the spec's `encoding`, else as UTF-8."""
    name = request.table.encoding or "utf-8"
    # Python's codec, as the web's table lacks names such as latin-1 and cp437.
    encoding = webencodings.Encoding(name, codecs.lookup(name))
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    with request.file.open() as file:
        raw = iter(partial(file.read, min(request.chunk_bytes, _PIECE_BYTES)), b"")
        texts, _ = webencodings.iter_decode(raw, encoding, errors="strict")
        for text in texts:
            yield newlines.decode(text).encode()
    yield newlines.decode("", final=True).encode()


class _OpenLine:
    """The pieces of a line whose end is still to come. It refuses one that is over the limits."""

    def __init__(self, request: ReadRequest) -> None:
        self.pieces: list[bytes] = []
        self.size = 0
        self._request = request
        self._marks: Counter[int] = Counter()

    def extend(self, piece: bytes) -> None:
        self.pieces.append(piece)
        self.size += len(piece)
        for mark in _VALUE_MARKS:
            self._marks[mark] += piece.count(mark)
        if max(self._marks.values()) > limits.LINE_VALUES:
            excess = f"{limits.LINE_VALUES:,} values"
        elif self.size > limits.RECORD_BYTES:
            excess = size_text(limits.RECORD_BYTES)
        else:
            return
        raise self._request.error(
            f"{self._request.file} has a line that is over the limit of {excess}. Give each node "
            "or edge a line of its own."
        )
