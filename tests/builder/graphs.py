"""Building small tables, and plain views of the result."""

import io
import struct

import numpy as np

import lightning_gnn as lg
from tests.helpers import simple_spec, write_spec

LOOP = "a,b\n1,1\n"


def build(folder, node=None, edge=None, options=None, **files):
    names = [name.replace("_", ".") for name in files if name.startswith("nodes_")]
    node = {"files": names[-1] if names else "nodes.csv", **(node or {})}
    spec = write_spec(folder, simple_spec(node, edge), **{"edges_csv": LOOP, **files})
    return lg.build_dataset(spec, folder / "root", **(options or {}))


def edge_list(graph, relation=None):
    src_type, _, dst_type = graph.schema.relation(relation)
    ids = range(graph.num_edges(relation))
    src, dst = graph.find_edges(ids, relation)
    ends = graph.original_ids(src, src_type).tolist(), graph.original_ids(dst, dst_type).tolist()
    return list(zip(*ends, graph.original_edge_ids(ids, relation).tolist()))


def splits_of(graph):
    return [set(graph.original_ids(graph.split(s)).tolist()) for s in ("train", "val", "test")]


def stored(graph):
    """The checksum of each file."""
    return {name: entry["sha256"] for name, entry in graph.manifest["files"].items()}


def varint(number):
    number, out = number % 2**64, b""
    while number > 127:
        number, out = number >> 7, out + bytes([number & 127 | 128])
    return out + bytes([number])


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def example(row, packed=True):
    """A `tf.Example`, written without the code under test."""
    entries = b""
    for name, values in row.items():
        values = values if isinstance(values, list) else [values]
        if isinstance(values[0], str):
            feature = field(1, b"".join(field(1, value.encode()) for value in values))
        else:
            real = isinstance(values[0], float)
            parts = [struct.pack("<f", v) if real else varint(v) for v in values]
            tag = b"\x0d" if real else b"\x08"
            body = field(1, b"".join(parts)) if packed else b"".join(tag + p for p in parts)
            feature = field(2 if real else 3, body)
        entries += field(1, field(1, name.encode()) + field(2, feature))
    return field(1, entries)


def _masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def record(data, claimed=None):
    length = struct.pack("<Q", len(data) if claimed is None else claimed)
    return length + _masked_crc(length) + data + _masked_crc(data)


def tfrecords(rows, packed=True):
    return b"".join(record(example(row, packed)) for row in rows)


def npy(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()
