"""Reading settings, and refusing to continue work under other ones."""
