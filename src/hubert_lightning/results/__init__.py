"""What a model is worth: unit quality."""
