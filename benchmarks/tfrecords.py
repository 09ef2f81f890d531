"""Decoding TFRecords beside tf.data with batched parsing, on the same files and cores.

TensorFlow writes the files and reads them in its own environment.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from peers import python_of
from workload import FEATURES, add_options

SHARDS = 4
# By table: rows in a shard, and the columns with their widths. A width of 0 is one integer.
TABLES = {
    "nodes": (100_000, {"id": 0, "label": 0, "x": FEATURES}),
    "edges": (500_000, {"id": 0, "to": 0}),
}


def timed(read: Callable[[], int]) -> tuple[float, int]:
    """The median seconds after a warm-up, and the sum of the ids."""
    runs = [(time.perf_counter(), read(), time.perf_counter()) for _ in range(4)]
    return statistics.median(end - start for start, _, end in runs[1:]), runs[0][1]


def tensorflow(table: str, files: list[Path]) -> tuple[float, int]:
    import tensorflow as tf

    (rows, columns), rng = TABLES[table], np.random.default_rng(0)
    for file in (file for file in files if not file.exists()):
        with tf.io.TFRecordWriter(f"{file}.draft") as writer:
            for _ in range(rows):
                example = tf.train.Example()
                for name, width in columns.items():
                    feature = example.features.feature[name]
                    if width:
                        feature.float_list.value.extend(rng.random(width).tolist())
                    else:
                        feature.int64_list.value.append(rng.integers(2**31))
                writer.write(example.SerializeToString())
        Path(f"{file}.draft").rename(file)
    spec = {
        name: tf.io.FixedLenFeature([width] if width else [], tf.float32 if width else tf.int64)
        for name, width in columns.items()
    }

    def batches(name: object) -> object:
        return tf.data.TFRecordDataset(name, buffer_size=1 << 23).batch(10_000)

    parallel = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}
    names = tf.data.Dataset.from_tensor_slices(list(map(str, files)))
    records = tf.data.TFRecordDataset(names, buffer_size=1 << 23).batch(10_000)
    pipelines = (
        each.map(lambda batch: tf.io.parse_example(batch, spec), **parallel).prefetch(4)
        for each in (records, names.interleave(batches, **parallel))
    )
    return min(timed(lambda p=p: sum(int(b["id"].numpy().sum()) for b in p)) for p in pipelines)


def ours(table: str, files: list[Path]) -> tuple[float, int]:
    from lightning_gnn.builder.readers.dispatch import read_file
    from lightning_gnn.builder.readers.request import ReadRequest
    from lightning_gnn.builder.sources.files import File
    from lightning_gnn.builder.spec.fields import TableSpec

    def one(file: Path) -> int:
        request = ReadRequest(
            TableSpec(place=table), File(str(file)), tuple(TABLES[table][1]), 1 << 24
        )
        return sum(int(part["id"].to_numpy().sum()) for part in read_file(request))

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return timed(lambda: sum(pool.map(one, files)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--as-peer", help=argparse.SUPPRESS)
    args = parser.parse_args()
    (folder := args.work / "tfrecords").mkdir(parents=True, exist_ok=True)
    files = {t: [folder / f"{t}-{i}.tfrecord" for i in range(SHARDS)] for t in TABLES}
    if args.as_peer:
        print(json.dumps(tensorflow(args.as_peer, files[args.as_peer])))
        return
    print("| Table | tf.data, records a second | Ours | Ours is |\n|---|---|---|---|")
    for table, (rows, _) in TABLES.items():
        command = [python_of("tensorflow", args.envs), __file__, "--work", args.work]
        done = subprocess.run([*command, "--as-peer", table], stdout=subprocess.PIPE, check=True)
        (slow, expected), (fast, total) = json.loads(done.stdout), ours(table, files[table])
        assert total == expected
        rates = " | ".join(f"{SHARDS * rows / seconds:,.0f}" for seconds in (slow, fast))
        print(f"| {table} | {rates} | {slow / fast:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
