name: shadow
fanouts: [10, 5]  # as for neighbor; model.num_layers is free of their number
num_layers: null  # of batch.blocks, and the model's default; null: one for each fan-out
replace: false
weighted: false
temporal: null  # uniform or latest: only edges before each seed's time
