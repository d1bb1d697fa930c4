"""Plain torch modules. No Lightning, no files."""
