"""The two ends of a run on the standard workload: its first batch, and embedding every node."""

import argparse
import shutil
import statistics
import sys

from memory import TIMED, watched
from workload import BATCH_SIZE, FANOUTS, HIDDEN, add_options, prepare

_OPTIONS = f"sampler=lg.NeighborSampler({FANOUTS}), batch_size={BATCH_SIZE}"
_DATA = f"lg.GraphDataModule(sys.argv[1], {_OPTIONS})"
_FIRST = f"next(iter({_DATA}.train_dataloader())).x"
_GNN = f"lg.nn.GNN(data.schema, hidden_size={HIDDEN}, num_layers={len(FANOUTS)})"
_EMBED = f"data = {_DATA}; lg.embed({_GNN}, data, sys.argv[2])"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    args = parser.parse_args()
    build, out = prepare(args).path, args.work / "embeddings"
    first, embed = (TIMED.format("import lightning_gnn as lg", work) for work in (_FIRST, _EMBED))
    times = [watched(sys.executable, first, build)[0] for _ in range(6)][1:]
    print(f"First batch: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")
    seconds, peak = watched(sys.executable, embed, build, out)
    print(f"All embeddings: {seconds:.0f} s, in {peak / 1e9:.2f} GB of private memory")
    shutil.rmtree(out)


if __name__ == "__main__":
    main()
