# @package _global_
monitor: val/loss
data: {batch_size: 180, eval_batch_size: 1024}
sampler: {fanouts: [10, 10], eval_fanouts: [-1, -1]}
model: {hidden_size: 64, dropout: 0.5, input_dropout: 0.5, layer_norm: true, lr: 0.005, featureless: embedding}
trainer: {max_epochs: 40}
