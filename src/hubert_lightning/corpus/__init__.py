"""Users' files to shards, and reading and writing audio and label shards."""
