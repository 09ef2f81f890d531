name: node
target: null  # a node type or a list of them; null: the one that has labels
