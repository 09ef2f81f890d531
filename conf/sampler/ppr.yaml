name: ppr
k: 32  # nodes in each seed's subgraph
alpha: 0.15  # the chance of a restart
epsilon: 0.0001  # smaller is more exact, and slower
num_layers: 2  # of batch.blocks, and the model's default
