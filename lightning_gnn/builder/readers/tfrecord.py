"""Reading TFRecord files of `tf.Example` messages."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_gnn.builder import limits
from lightning_gnn.builder.readers import tfrecord_kernels
from lightning_gnn.builder.readers.request import Columns, ReadRequest
from lightning_gnn.builder.sources.files import READ_ERRORS
from lightning_gnn.errors import InputError, size_text

_PROBLEMS = {
    tfrecord_kernels.NEEDS_MORE: "is cut off",
    tfrecord_kernels.BAD_HEADER: "has a length that does not match its checksum",
    tfrecord_kernels.BAD_DATA: "does not match its checksum",
    tfrecord_kernels.TOO_LARGE: f"is over the limit of {size_text(limits.RECORD_BYTES)}",
}
_MAX_BATCH_BYTES = 1 << 21  # bytes: the passes over them then stay in the cache
ErrorFactory = Callable[
    [int, str], InputError
]  # from a record's place in its batch, and the problem


def read(request: ReadRequest) -> Iterator[Columns]:
    names = request.columns or ()
    unseen = set(names) - set(request.partition_cells)
    first_record = None
    for data, bounds, record_error in _records(request):
        if first_record is None:
            first_record = data[: bounds[1]].copy()
            if request.columns is None:
                names = _names(data, bounds[:100], record_error)
        all_spans = _locate(data, bounds, [name.encode() for name in names], record_error)
        columns = {}
        for name, spans in zip(names, all_spans):
            if spans[:, 0].any():
                unseen.discard(name)
            elif name in request.partition_cells:
                continue
            columns[name] = _column(data, name, spans, record_error)
        yield columns
    if first_record is not None and unseen:
        present = _names(first_record, np.array([0, len(first_record)]), record_error)
        request.match(present)  # raises if it can name a missing column
        raise request.error(
            f"{request.file} has no values for {sorted(unseen)}. It has {list(present)}."
        )


def _is_gzipped(request: ReadRequest) -> bool:
    """Tell by the contents, as TensorFlow's writers often leave ".gz" out of the name."""
    head = np.frombuffer(bytearray(request.file.head(12)), np.uint8)
    if head[:2].tobytes() != b"\x1f\x8b":
        return False
    # A record's length may begin with the same two bytes, but its checksum then matches.
    _, status = tfrecord_kernels.frame(head, limits.RECORD_BYTES)
    return status != tfrecord_kernels.NEEDS_MORE


def _records(request: ReadRequest) -> Iterator[tuple[np.ndarray, np.ndarray, ErrorFactory]]:
    """Yield a buffer, which the next step overwrites, and the bounds of the valid records in it."""
    zipped = _is_gzipped(request)
    buffer = np.empty(max(min(request.chunk_bytes, _MAX_BATCH_BYTES), 64), np.uint8)
    bounds = np.zeros(1, np.int64)
    filled = 0  # bytes in the buffer
    offset = 0  # bytes before it
    number = 0  # records before it

    def record_error(record: int, problem: str) -> InputError:
        return request.error(
            f"record {number + record + 1} of {request.file}, at byte {offset + bounds[record]:,}, "
            f"{problem}. Write or copy the file again."
        )

    with request.file.open(".gz" if zipped else None) as file:
        while True:
            try:
                count = file.readinto(buffer[filled:].data)  # type: ignore[attr-defined]
            except READ_ERRORS as error:
                raise record_error(0, f"or a later one cannot be read ({error})") from None
            filled += count
            bounds, status = tfrecord_kernels.frame(buffer[:filled], limits.RECORD_BYTES)
            used = int(bounds[-1])
            is_cut_off = not count and used < filled
            if status != tfrecord_kernels.NEEDS_MORE or is_cut_off:
                raise record_error(len(bounds) - 1, _PROBLEMS[status])
            if not count:
                return
            if used:
                yield buffer, bounds, record_error
                buffer[: filled - used] = buffer[used:filled]
                filled -= used
                offset += used
                number += len(bounds) - 1
                bounds = bounds[:1]
            elif filled == len(buffer):  # grown as bytes arrive, not by what a record claims
                buffer = np.concatenate([buffer, buffer])


def _locate(
    data: np.ndarray, bounds: np.ndarray, names: list[bytes], record_error: ErrorFactory
) -> np.ndarray:
    """Return, for each name and record, the feature's kind and the bounds of its values."""
    spans = np.zeros((len(names), len(bounds) - 1, 3), np.int32)
    offsets = np.cumsum([0, *map(len, names)])
    text = np.frombuffer(b"".join(names), np.uint8)
    bad = tfrecord_kernels.locate(data, bounds, offsets, text, spans)
    if bad >= 0:
        raise record_error(bad, "is not a tf.Example")
    return spans


def _names(data: np.ndarray, bounds: np.ndarray, record_error: ErrorFactory) -> tuple[str, ...]:
    _locate(data, bounds, [], record_error)  # checks the records, which `names_in` does not
    found = {
        data[a:b].tobytes().decode(errors="replace")
        for a, b in tfrecord_kernels.names_in(data, bounds)
    }
    return tuple(sorted(found))


def _column(data: np.ndarray, name: str, spans: np.ndarray, record_error: ErrorFactory) -> Any:
    """Decode a feature as scalars, or as lists if a record has several values. Absent is null."""
    kinds = spans[:, 0]
    kind = int(kinds.max())
    absent = kinds == tfrecord_kernels.ABSENT
    mixed = (kinds != kind) & ~absent
    if mixed.any():
        raise record_error(int(mixed.argmax()), f"has another type of {name!r} than other records")
    room = int((spans[:, 2] - spans[:, 1]).sum())
    lists = np.empty(len(spans) + 1, np.int64)
    numbers = np.zeros(1 if kind == tfrecord_kernels.FLOATS else room + 1, np.int64)
    raw = np.empty(0 if kind == tfrecord_kernels.INTEGERS else room, np.uint8)
    bad = tfrecord_kernels.decode(data, spans, kind, lists, numbers, raw)
    if bad >= 0:
        raise record_error(bad, f"has damaged values of {name!r}")
    count = int(lists[-1])
    lengths = np.diff(lists)
    if kind == tfrecord_kernels.INTEGERS:
        values = pa.array(numbers[:count])
    elif kind == tfrecord_kernels.FLOATS:
        values = pa.array(raw[: 4 * count].view("<f4"))
    else:
        buffers = [None, pa.py_buffer(numbers), pa.py_buffer(raw)]
        values = pa.Array.from_buffers(pa.large_binary(), count, buffers)
        try:
            values = pc.cast(values, pa.large_string())
        except pa.ArrowInvalid:
            raise record_error(
                0, f"or a later one has bytes in {name!r} that are not UTF-8"
            ) from None
    if lengths.max() > 1:
        return pa.LargeListArray.from_arrays(lists, values, mask=pa.array(absent))
    if lengths.all():
        return values
    return values.take(pa.array(lists[:-1], mask=lengths == 0))
