"""Users' files to a corpus."""
