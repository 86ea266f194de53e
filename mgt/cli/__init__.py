"""The `mgt` command."""
