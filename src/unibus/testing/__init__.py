"""Tools for testing with unibus. `unibus.testing.contract` checks a backend's promises."""
