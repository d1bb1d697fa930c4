"""What turns audio or video into frames."""
