"""Benchmark support for all packages. It is never shipped."""
