"""A run's results as one page, with its plots."""
