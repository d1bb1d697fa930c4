"""What a model is worth: the quality of its units and layers."""
