#!/usr/bin/env bash
# Builds a dataset across two hosts and trains on it, with neither holding the whole.
#
#   examples/two_hosts.sh SOURCE [OVERRIDES...]
#
# On real machines, run the one `torchrun` command below on each. Here both hosts are on this
# machine, each in a folder of its own, ./host-0 and ./host-1. With ISOLATE=1, as root on Linux, each
# also gets its own network namespace, and cannot see the other's folder.
set -euo pipefail
source=$(realpath "$1")
shift
master=127.0.0.1

launch() {
    local rank=$1 enter=(env)
    shift
    cd "host-$rank"
    if [[ ${ISOLATE:-} ]]; then  # `ip netns exec` gives it mounts of its own too
        enter=(ip netns exec "gnn$$-$rank" sh -c 'mount -t tmpfs none "$0" && exec "$@"')
        enter+=("../host-$((1 - rank))")
    fi
    exec "${enter[@]}" \
        torchrun --nnodes=2 --node-rank="$rank" --nproc-per-node=1 \
        --master-addr="$master" --master-port="${PORT:-29500}" \
        -m lightning_gnn fit data.source="$source" data.root=dataset data.spread=true \
        trainer.num_nodes=2 trainer.devices=1 trainer.strategy=ddp_cooperative \
        output_dir=run "$@"
}

mkdir -p host-0 host-1
if [[ ${ISOLATE:-} ]]; then
    master=10.77.0.1
    trap 'ip netns delete gnn$$-0; ip netns delete gnn$$-1' EXIT
    ip netns add gnn$$-0
    ip netns add gnn$$-1
    ip link add wire netns gnn$$-0 type veth peer name wire netns gnn$$-1
    for rank in 0 1; do
        ip -n gnn$$-$rank address add 10.77.0.$((rank + 1))/24 dev wire
        ip -n gnn$$-$rank link set wire up
        ip -n gnn$$-$rank link set lo up
    done
    export GLOO_SOCKET_IFNAME=wire
fi

launch 0 "$@" &
first=$!
launch 1 "$@" &
wait $!
wait $first
du -sh host-*/dataset
cat host-0/run/metrics.json
