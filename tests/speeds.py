def mark_and_order(items):
    pass
