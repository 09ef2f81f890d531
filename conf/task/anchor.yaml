# @package _global_
defaults:
  - override /model: gcn

task:
  name: anchor
  target: null  # a relation; null: the one that has label tables, or the only one
  fraction: null  # of its edges to take as positives, where it has no label tables; null: 0.3
  max_positives: 16
  max_hard_negatives: 16
  random_negatives: 512
  in_batch_negatives: true
  remove_accidental_hits: true
  temperature: 0.07
  ks: [10, 50]
  split: null  # such as {val: 0.1, test: 0.1}, in place of the dataset's
  fold: null  # [i, k]: of k folds, test on fold i and validate on the next

data: {batch_size: 128}
model: {lr: 0.001}
