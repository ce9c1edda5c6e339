"""The machinery behind `Bus`: connections, publishing, consuming. Not public."""
