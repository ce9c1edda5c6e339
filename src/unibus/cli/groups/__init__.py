"""The commands that act on topics and groups."""
