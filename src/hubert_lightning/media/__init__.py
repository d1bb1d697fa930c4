"""Decoding audio and video, and finding faces."""
