"""What the DataModule needs from Lightning: the Trainer's state, callbacks and checkpoints."""
