"""Choosing a file's reader, and making all readers' results and failures alike."""

import csv
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lightning_gnn.builder.readers import jsonl, parquet, text, tfrecord
from lightning_gnn.builder.readers.request import Columns, ReadRequest
from lightning_gnn.builder.sources.files import READ_ERRORS, File
from lightning_gnn.builder.spec.fields import FORMATS
from lightning_gnn.builder.tables.chunks import is_list, is_text
from lightning_gnn.errors import InputError

_READERS = {"csv": text, "parquet": parquet, "jsonl": jsonl, "tfrecord": tfrecord}


class EncodingError(InputError):
    """A file's bytes are not text in the encoding that it is read with."""


def format_of(file: File) -> str | None:
    suffix = file.suffixes[0].partition("-")[0]  # as in data.tfrecord-00001-of-00004
    return next((name for name, suffixes in FORMATS.items() if suffix in suffixes), None)


def read_file(request: ReadRequest) -> Iterator[Columns]:
    """Yield a file's rows in parts of about `chunk_bytes`, none of which is empty."""
    try:
        if request.is_part and not request.file.path.stat().st_size:
            return
        for columns in _reader_of(request).read(request):
            size = max(map(len, columns.values()), default=0)
            if not size:
                continue
            for name, cell in request.partition_cells.items():
                if name not in columns:
                    request.from_folders.add(name)
                    columns[name] = pa.repeat(pa.scalar(cell, pa.large_string()), size)
            yield {name: _normalize(request, name, array) for name, array in columns.items()}
    except UnicodeError as error:
        raise _encoding_error(request, error) from None
    except (pa.ArrowException, csv.Error, *READ_ERRORS) as error:
        raise request.error(f"cannot read {request.file}: {str(error)[:300]}") from None


def _reader_of(request: ReadRequest) -> Any:
    name = request.table.format or format_of(request.file)
    if not name:
        suffixes = ", ".join(suffix for each in FORMATS.values() for suffix in each)
        raise request.error(
            f"the format of {request.file} is unknown. The known endings are {suffixes}. If it is "
            f"one of {', '.join(FORMATS)} under another name, set `format`; otherwise export it "
            "as one of them."
        )
    return _READERS[name]


def _encoding_error(request: ReadRequest, error: UnicodeError) -> EncodingError:
    reason = str(error)
    if isinstance(error, UnicodeDecodeError):
        around = error.object[max(error.start - 20, 0) : error.end + 20]
        reason = f"it is not {error.encoding} in {bytes(around)!r}"
    return EncodingError(
        f"{request.table.place}: cannot decode {request.file}: {reason}. Set `encoding` to the one "
        "that it was saved in, such as windows-1252 for Western European text, windows-1251 for "
        "Cyrillic, or utf-16-le for UTF-16 without a byte-order mark. Or export it again as UTF-8."
    )


def _normalize(request: ReadRequest, name: str, array: Any) -> Any:
    """Decode dictionaries, and make all text `large_string`, with null for an empty cell."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_null(array.type) or pa.types.is_string_view(array.type):
        array = array.cast(pa.large_string())
    if is_text(array.type):
        array = pc.if_else(pc.equal(array, ""), None, array).cast(pa.large_string())
    if is_list(array.type):
        request.check_list_length(name, pc.max(pc.list_value_length(array)).as_py() or 0)
    if request.table.missing:
        array = without_missing(array, request.table.missing)
    return array


def without_missing(array: Any, spellings: tuple[str, ...]) -> Any:
    """Empty the cells that have one of these spellings. -999 is one in a column of numbers too."""
    if is_text(array.type):
        is_missing = pc.is_in(array, pa.array(spellings, array.type))
        for spelling in spellings:
            whole = re.fullmatch(r"(-?\d+)(\.0+)?", spelling)
            if whole:  # pandas writes -999 as -999.0 in a column of floats
                is_same = pc.match_substring_regex(array, rf"^{whole[1]}([.,]0+)?$")
                is_missing = pc.or_(is_missing, is_same)
        return pc.if_else(is_missing, None, array)
    if pa.types.is_float16(array.type):
        array = array.cast(pa.float32())  # Arrow cannot compare halves
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        for spelling in spellings:
            try:
                number = pa.scalar(spelling).cast(array.type)
            except pa.ArrowInvalid:
                continue  # no value of this column can be it
            array = pc.if_else(pc.equal(array, number), None, array)
    return array
