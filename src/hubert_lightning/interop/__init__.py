"""Reading models, ours and other tools'."""
