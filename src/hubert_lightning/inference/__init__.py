"""Applying a model to audio: transcripts, units and features."""
