"""A run on disk: its stages, what they were made from, and their results."""
