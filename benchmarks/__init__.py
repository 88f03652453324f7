"""Benchmarks, each beside its baseline in one run. docs/performance.md has the method."""
