"""`unibus run`."""
