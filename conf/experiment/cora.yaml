# @package _global_
defaults:
  - override /model: gcn

monitor: val/loss
data: {batch_size: 140, eval_batch_size: 1024}
sampler: {fanouts: [10, 10], eval_fanouts: [-1, -1]}
model: {hidden_size: 64, dropout: 0.7, input_dropout: 0.5, lr: 0.01, weight_decay: 0.005}
trainer: {max_epochs: 100}
