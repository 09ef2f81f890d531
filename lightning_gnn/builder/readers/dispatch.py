"""Choosing a file's reader, and making all readers' results and failures alike."""

import csv
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lightning_gnn.builder.readers import jsonl, parquet, text, tfrecord
from lightning_gnn.builder.readers.request import Columns, ReadRequest
from lightning_gnn.builder.sources.files import READ_ERRORS, File
from lightning_gnn.builder.spec.fields import FORMATS
from lightning_gnn.builder.tables.chunks import is_text

_READERS = {"csv": text, "parquet": parquet, "jsonl": jsonl, "tfrecord": tfrecord}


def format_of(file: File) -> str | None:
    suffix = file.suffixes[0].partition("-")[0]  # as in data.tfrecord-00001-of-00004
    return next((name for name, suffixes in FORMATS.items() if suffix in suffixes), None)


def read_file(request: ReadRequest) -> Iterator[Columns]:
    """Yield a file's rows in parts of about `chunk_bytes`, none of which is empty."""
    name = request.table.format or format_of(request.file)
    if not name:
        suffixes = ", ".join(suffix for each in FORMATS.values() for suffix in each)
        raise request.error(
            f"the format of {request.file} is unknown. End its name in one of {suffixes}, or set "
            f"`format` to one of {', '.join(FORMATS)}."
        )
    try:
        for columns in _READERS[name].read(request):
            if any(len(array) for array in columns.values()):
                yield {key: _normalize(array) for key, array in columns.items()}
    except UnicodeError as error:
        raise request.error(
            f"cannot decode {request.file} ({error}). Save it as UTF-8, or set `encoding`."
        ) from None
    except (pa.ArrowException, csv.Error, *READ_ERRORS) as error:
        raise request.error(f"cannot read {request.file}: {str(error)[:300]}") from None


def _normalize(array: Any) -> Any:
    """Decode dictionaries, and make all text `large_string`, with null for an empty cell."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_null(array.type) or pa.types.is_string_view(array.type):
        array = array.cast(pa.large_string())
    if is_text(array.type):
        array = pc.if_else(pc.equal(array, ""), None, array).cast(pa.large_string())
    return array
