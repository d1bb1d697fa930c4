"""The encoder's layers, on packed frames."""
