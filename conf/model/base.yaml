layer: sage  # or a factory of your own, as {_target_: ...}
hidden_size: 128
num_layers: null  # null: one for each fan-out
dropout: 0.2
input_dropout: 0.0
heads: 4  # of gat
layer_norm: false
featureless: sparse  # a learned table; or embedding, a dense one; or constant
stack_relations: true  # of sage, on 8 or more relations
lr: 0.003
weight_decay: 0.0
