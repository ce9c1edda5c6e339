"""The chaos suite. docs/reliability.md says how to run it and how to add a scenario."""
