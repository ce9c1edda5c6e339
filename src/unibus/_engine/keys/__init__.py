"""Keys of ordered topics that are set aside. docs/architecture.md describes the mechanism."""
