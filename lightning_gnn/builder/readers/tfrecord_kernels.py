"""TFRecord framing and `tf.Example` messages. Nothing is read outside the bounds that are given."""

from typing import Any

import numpy as np

from lightning_gnn.kernels.cpu.jit import copy_bytes, inlined, kernel

ABSENT, BYTES, FLOATS, INTEGERS = range(4)  # the last three are a Feature's field numbers
NEEDS_MORE, BAD_HEADER, BAD_DATA, TOO_LARGE = range(4)
FRAME = 16  # bytes around each record
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5  # protobuf's wire types
# The tags of a message's first and second field, where they hold a message or a string.
_FIELD_1 = (1 << 3) | _DELIMITED
_FIELD_2 = (2 << 3) | _DELIMITED


def _crc_tables() -> np.ndarray:
    """Make the lookup tables that compute CRC-32C sixteen bytes at a time."""
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = table >> 1 ^ (table & 1) * np.uint32(0x82F63B78)
    tables = [table]
    while len(tables) < 16:
        tables.append(tables[-1] >> 8 ^ table[tables[-1] & 255])
    return np.concatenate(tables)


_CRC = _crc_tables()


@inlined
def _word(data: np.ndarray, at: int) -> Any:
    value = np.uint64(0)
    for i in range(4):
        value |= np.uint64(data[np.uint64(at + i)]) << np.uint64(8 * i)
    return value


@inlined
def _matches(data: np.ndarray, at: int, stop: int) -> bool:
    """Return whether the bytes [at, stop) match the masked checksum that follows them."""
    u = np.uint64
    crc = u(0xFFFFFFFF)
    while at + 16 <= stop:
        head = crc ^ _word(data, at)
        crc = u(0)
        for i in range(4, 16):
            crc ^= u(_CRC[u(256 * (15 - i)) + u(data[u(at + i)])])
        for i in range(4):
            crc ^= u(_CRC[u(256 * (15 - i)) + (head >> u(8 * i) & u(255))])
        at += 16
    while at + 4 <= stop:
        head = crc ^ _word(data, at)
        crc = u(0)
        for i in range(4):
            crc ^= u(_CRC[u(256 * (3 - i)) + (head >> u(8 * i) & u(255))])
        at += 4
    for i in range(at, stop):
        crc = crc >> u(8) ^ u(_CRC[(crc ^ u(data[u(i)])) & u(255)])
    crc ^= u(0xFFFFFFFF)
    return ((crc >> u(15) | crc << u(17)) + u(0xA282EAD8)) & u(0xFFFFFFFF) == _word(data, stop)


@kernel
def frame(data: np.ndarray, limit: int) -> tuple[np.ndarray, int]:
    """Return the bounds of the leading records that are whole and valid, and what ended them."""
    bounds = np.empty(len(data) // FRAME + 1, np.int64)
    bounds[0] = 0
    count = 0
    at = 0
    status = NEEDS_MORE
    while at + 12 <= len(data):
        size = int(np.int64(_word(data, at)))
        if not _matches(data, at, at + 8):
            status = BAD_HEADER
        elif size > limit or _word(data, at + 4):
            status = TOO_LARGE
        elif at + size + FRAME > len(data):
            break
        elif not _matches(data, at + 12, at + 12 + size):
            status = BAD_DATA
        if status != NEEDS_MORE:
            break
        at += size + FRAME
        count += 1
        bounds[count] = at
    return bounds[: count + 1], status


@inlined
def _varint(data: np.ndarray, at: int, stop: int) -> tuple[Any, int]:
    """Return a varint's value and its end, which is past `stop` if it is cut off."""
    value = np.int64(0)
    shift = 0
    while at < stop and shift < 70:
        byte = np.int64(data[np.uint64(at)])
        value |= (byte & 127) << shift
        at += 1
        shift += 7
        if byte < 128:
            return value, at
    return value, stop + 1


@inlined
def _field(data: np.ndarray, at: int, stop: int) -> tuple[Any, int, int]:
    """Return the next field's tag and its value's bounds, which end past `stop` if damaged."""
    tag, at = _varint(data, at, stop)
    wire = tag & 7
    end = stop + 1
    if wire == _DELIMITED:
        size, at = _varint(data, at, stop)
        end = at + size if 0 <= size <= stop else stop + 1
    elif wire == _VARINT:
        end = _varint(data, at, stop)[1]
    elif wire in (_FIXED32, _FIXED64):
        end = at + (4 if wire == _FIXED32 else 8)
    return tag, at, end


@inlined
def _entry(data: np.ndarray, at: int, stop: int) -> tuple[int, int, Any, int, int]:
    """Parse one entry of the feature map.

    Returns the bounds of its name, its kind (-1 if it is damaged) and the bounds of its list.
    """
    name = name_end = first = last = 0
    kind = np.int64(ABSENT)
    while at < stop:
        tag, start, at = _field(data, at, stop)
        if at > stop:
            return 0, 0, np.int64(-1), 0, 0
        if tag == _FIELD_1:
            name, name_end = start, at
        while tag == _FIELD_2 and start < at:
            inner, values, start = _field(data, start, at)
            if start > at:
                return 0, 0, np.int64(-1), 0, 0
            if inner & 7 == _DELIMITED and BYTES <= inner >> 3 <= INTEGERS:
                kind = inner >> 3
                first, last = values, start
    return name, name_end, kind, first, last


@kernel
def locate(
    data: np.ndarray, bounds: np.ndarray, offsets: np.ndarray, names: np.ndarray, out: np.ndarray
) -> int:
    """Fill `out[name, record]` with a feature's kind and the bounds of its list.

    Returns the first record that is no Example, or -1.
    """
    column = 0
    count = len(offsets) - 1
    for record in range(len(bounds) - 1):
        at, stop = bounds[record] + 12, bounds[record + 1] - 4
        while at < stop:
            tag, inside, at = _field(data, at, stop)
            if at > stop:
                return record
            while tag == _FIELD_1 and inside < at:
                inner, start, inside = _field(data, inside, at)
                if inside > at:
                    return record
                if inner != _FIELD_1:
                    continue
                name, name_end, kind, first, last = _entry(data, start, inside)
                if kind < 0:
                    return record
                for _ in range(count):  # from the last match, as records mostly keep one order
                    column = column + 1 if column + 1 < count else 0
                    wanted = offsets[column]
                    if offsets[column + 1] - wanted != name_end - name:
                        continue
                    k = 0
                    while name + k < name_end and data[name + k] == names[wanted + k]:
                        k += 1
                    if name + k == name_end:
                        out[column, record, 0] = kind
                        out[column, record, 1], out[column, record, 2] = first, last
                        break
    return -1


@kernel
def names_in(data: np.ndarray, bounds: np.ndarray) -> list[tuple[int, int]]:
    """Return the bounds of every feature's name, in records that `locate` has accepted."""
    found = []
    for record in range(len(bounds) - 1):
        at, stop = bounds[record] + 12, bounds[record + 1] - 4
        while at < stop:
            tag, inside, at = _field(data, at, stop)
            while tag == _FIELD_1 and inside < at:
                inner, start, inside = _field(data, inside, at)
                if inner == _FIELD_1:
                    found.append(_entry(data, start, inside)[:2])
    return found


@kernel
def decode(
    data: np.ndarray,
    spans: np.ndarray,
    kind: int,
    lists: np.ndarray,
    numbers: np.ndarray,
    raw: np.ndarray,
) -> int:
    """Read one feature of every record. Returns the first record that is damaged, or -1.

    `lists` gets each record's first value. Integers go to `numbers`, and floats to `raw`. Texts go
    to `raw` too, and their ends to `numbers[1:]`. Each needs room for all the spans' bytes.
    """
    count = size = 0
    for record in range(len(spans)):
        lists[record] = count
        at, stop = spans[record, 1], spans[record, 2]
        while at < stop:
            tag, start, at = _field(data, at, stop)
            if at > stop:
                return record
            if tag >> 3 != 1:
                continue
            wire = tag & 7
            if kind == INTEGERS and wire in (_VARINT, _DELIMITED):
                while start < at:
                    numbers[count], start = _varint(data, start, at)
                    count += 1
                if start > at:
                    return record
                continue
            if kind == FLOATS and wire in (_FIXED32, _DELIMITED) and not (at - start) % 4:
                count += (at - start) // 4
            elif kind == BYTES and wire == _DELIMITED:
                count += 1
                numbers[count] = size + at - start
            else:
                return record
            copy_bytes(raw, size, data, start, at - start)
            size += at - start
    lists[len(spans)] = count
    return -1
