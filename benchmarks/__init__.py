"""Measurements of the scheduler. Each prints one JSON object last. docs/benchmarks.md gives the methods."""
