"""The steps that one attempt passes through. Each gets an `Attempt` and returns an outcome."""
