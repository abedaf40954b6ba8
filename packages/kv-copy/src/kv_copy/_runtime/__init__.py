# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""Plumbing common to all packages. It holds no single package's logic."""
