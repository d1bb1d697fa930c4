"""The stored format: audio and label shards, and their index."""
