name: node
target: null  # a node type or a list of them; null: the one that has labels
inductive: false  # train without the validation and test nodes
split: null  # such as {val: 0.1, test: 0.1}, in place of the dataset's
fold: null  # [i, k]: of k folds, test on fold i and validate on the next
