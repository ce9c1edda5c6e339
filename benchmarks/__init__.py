"""The benchmark. docs/performance.md describes the method and gives the figures."""
