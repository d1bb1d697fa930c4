"""The `hubert` command."""
