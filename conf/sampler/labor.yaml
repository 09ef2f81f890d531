name: labor
fanouts: [15, 10]
eval_fanouts: null  # null: the same
weighted: false
layer_dependency: false
batch_dependency: 1  # steps for which a node keeps its variate
precompute: false  # true: the last fan-out becomes an exact aggregate, computed once
