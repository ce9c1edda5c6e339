"""The commands that send and read messages."""
