"""The values and options that applications hold. `unibus` exports the public ones."""
