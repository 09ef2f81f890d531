"""TFRecords of `tf.Example`."""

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
    tfrecord_kernels.LOCAL_READER: "is cut off",
    tfrecord_kernels.BAD_HEADER: "has a length that does not match its checksum",
    tfrecord_kernels.BAD_DATA: "does not match its checksum",
    tfrecord_kernels.TOO_LARGE: f"is over the limit of {size_text(limits.RECORD_BYTES)}",
}
_MOST_AT_ONCE = 1 << 21  # bytes: the passes over them then stay in the cache
Blame = Callable[[int, str], InputError]


def read(request: ReadRequest) -> Iterator[Columns]:
    names, first = request.columns, b""
    unseen, has_records = set(names or ()), False
    for data, bounds, blame in _records(request):
        if not has_records:
            first, has_records = data[: bounds[1]].tobytes(), True
            names = _names(data, bounds[:100], blame) if names is None else names
        encoded = [name.encode() for name in names or ()]
        spans = _locate(data, bounds, encoded, blame)
        unseen -= {name for name, each in zip(names or (), spans) if each[:, 0].any()}
        yield {name: _column(data, name, each, blame) for name, each in zip(names or (), spans)}
    if has_records and unseen:
        present = _names(
            np.frombuffer(bytearray(first), np.uint8), np.array([0, len(first)]), blame
        )
        request.match(present)
        raise request.error(
            f"{request.file} has no values for {sorted(unseen)}. It has {list(present)}."
        )


def _records(request: ReadRequest) -> Iterator[tuple[np.ndarray, np.ndarray, Blame]]:
    """Bytes, which the next step overwrites, and the bounds of the sound records in them."""
    head = np.frombuffer(bytearray(request.file.head(12)), np.uint8)
    # TensorFlow's writers often leave ".gz" out of the name.
    zipped = (
        head[:2].tobytes() == b"\x1f\x8b" and tfrecord_kernels.frame(head, limits.RECORD_BYTES)[1]
    )
    buffer = np.empty(max(min(request.chunk_bytes, _MOST_AT_ONCE), 64), np.uint8)
    bounds, filled, offset, number = np.zeros(1, np.int64), 0, 0, 0

    def blame(record: int, problem: str) -> InputError:
        return request.error(
            f"record {number + record + 1} of {request.file}, at byte {offset + bounds[record]:,}, "
            f"{problem}. Write or copy the file again."
        )

    with request.file.open(".gz" if zipped else None) as file:
        while True:
            try:
                count = file.readinto(buffer[filled:].data)  # type: ignore[attr-defined]
            except READ_ERRORS as error:
                raise blame(0, f"or a later one cannot be read ({error})") from None
            filled += count
            bounds, verdict = tfrecord_kernels.frame(buffer[:filled], limits.RECORD_BYTES)
            if verdict != tfrecord_kernels.LOCAL_READER or (not count and bounds[-1] < filled):
                raise blame(len(bounds) - 1, _PROBLEMS[verdict])
            if not count:
                return
            if used := int(bounds[-1]):
                yield buffer, bounds, blame
                buffer[: filled - used] = buffer[used:filled]
                filled, offset, number = filled - used, offset + used, number + len(bounds) - 1
                bounds = bounds[:1]
            elif filled == len(buffer):  # grown as bytes arrive, not by what a record claims
                buffer = np.concatenate([buffer, buffer])


def _locate(data: np.ndarray, bounds: np.ndarray, names: list[bytes], blame: Blame) -> np.ndarray:
    spans = np.zeros((len(names), len(bounds) - 1, 3), np.int32)
    offsets, text = np.cumsum([0, *map(len, names)]), np.frombuffer(b"".join(names), np.uint8)
    if (bad := tfrecord_kernels.locate(data, bounds, offsets, text, spans)) >= 0:
        raise blame(bad, "is not a tf.Example")
    return spans


def _names(data: np.ndarray, bounds: np.ndarray, blame: Blame) -> tuple[str, ...]:
    _locate(data, bounds, [], blame)
    found = {
        data[a:b].tobytes().decode(errors="replace")
        for a, b in tfrecord_kernels.names_in(data, bounds)
    }
    return tuple(sorted(found))


def _column(data: np.ndarray, name: str, spans: np.ndarray, blame: Blame) -> Any:
    """Scalars if no record has several values, and otherwise lists. Null where it is absent."""
    kinds = spans[:, 0]
    kind, absent = int(kinds.max()), kinds == tfrecord_kernels.ABSENT
    if (mixed := (kinds != kind) & ~absent).any():
        raise blame(int(mixed.argmax()), f"has another type of {name!r} than other records")
    room = int((spans[:, 2] - spans[:, 1]).sum())
    lists = np.empty(len(spans) + 1, np.int64)
    numbers = np.zeros(1 if kind == tfrecord_kernels.FLOATS else room + 1, np.int64)
    raw = np.empty(0 if kind == tfrecord_kernels.INTEGERS else room, np.uint8)
    if (bad := tfrecord_kernels.decode(data, spans, kind, lists, numbers, raw)) >= 0:
        raise blame(bad, f"has damaged values of {name!r}")
    count, lengths = int(lists[-1]), np.diff(lists)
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
            raise blame(0, f"or a later one has bytes in {name!r} that are not UTF-8") from None
    if lengths.max() > 1:
        return pa.LargeListArray.from_arrays(lists, values, mask=pa.array(absent))
    return values if lengths.all() else values.take(pa.array(lists[:-1], mask=lengths == 0))
