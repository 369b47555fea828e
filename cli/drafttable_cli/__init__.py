"""The `drafttable` command: everything that works with no cluster."""
