# @package _global_
defaults:
  - override /model: gcn
  - override /task: link

monitor: val/auroc
data: {batch_size: 1024, eval_batch_size: 1024}
sampler: {fanouts: [-1, -1]}
model: {hidden_size: 256, dropout: 0.2, lr: 0.002}
trainer: {max_epochs: 30}
