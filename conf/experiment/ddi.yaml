# @package _global_
defaults:
  - override /model: sage
  - override /task: link

monitor: val/hits@20
# Its negatives are one pool, so the scores of different sources must compare.
task: {negatives_by: pairs, scorer: mlp, hide: none, ks: [10, 20, 30]}
data: {batch_size: 16384, eval_batch_size: 140000}
sampler: {fanouts: [-1]}
model: {hidden_size: 64, input_dropout: 0.1, lr: 0.01, featureless: embedding}
trainer: {max_epochs: 25, gradient_clip_val: 1.0}
