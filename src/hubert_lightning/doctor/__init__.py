"""Checks of what cannot be tested without the user's hardware."""
