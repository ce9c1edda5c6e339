"""`make test-containers`: `prepare` runs with the network, and `sealed` without."""
