# @package _global_
monitor: val/auroc
data: {batch_size: 256, eval_batch_size: 4096}
sampler: {fanouts: [50, 10], eval_fanouts: [-1, -1]}
model: {hidden_size: 128, dropout: 0.2, layer_norm: true, lr: 0.005}
trainer: {max_epochs: 40}
