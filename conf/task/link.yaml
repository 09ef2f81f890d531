name: link
target: null  # a relation or a list of them; null: the one that has a split, or the only one
negatives: 1  # for each positive
negatives_by: uniform  # or degree; pairs, which draws the source too; or given, by the spec's table
shared_negatives: false  # true: one set for the whole batch
eval_negatives: null  # null: the dataset's own, or else 20
eval_negatives_by: uniform
scorer: dot  # or mlp
ks: null  # null: 1, 3 and 10; with a pool of negatives, 20, 50 and 100 too
hide: pair  # or edge, none, or {RELATION: ITS_REVERSE}
hold_out: true  # false leaks validation and test edges into the messages
val_edges_at_test: false
split: null  # such as {val: 0.1, test: 0.1}, in place of the dataset's
fold: null  # [i, k]: of k folds, test on fold i and validate on the next
