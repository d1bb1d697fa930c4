"""Our own checkpoints, and what any file that holds a model can be asked for."""
