"""The steps that a received message passes through. Each only returns an outcome."""
