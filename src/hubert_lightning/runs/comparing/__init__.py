"""Setting runs side by side: what differs between them, and which of their scores can be compared."""
