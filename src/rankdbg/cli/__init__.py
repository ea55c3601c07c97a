"""The `rankdbg` command."""
