source: null  # a spec or a built dataset; null: a generated graph
root: null  # where a spec is built; null: under ~/.cache/lightning_gnn
partitions: null  # null: 1
partitioner: null  # hash or range; null: hash
batch_size: 512  # per rank
eval_batch_size: null
shuffle: true
drop_last: false
prefetch: 2
num_threads: null
num_workers: 0  # processes that sample
overlap: true  # false: load synchronously
placement:
  topology: auto  # or device, pinned, mapped
  features: auto  # or those, or disk
  cache_bytes: null  # on the GPU, such as 4GB
  cpu_cache_bytes: null  # over features on disk
