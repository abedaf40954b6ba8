"""Plumbing common to all packages. It holds no single package's logic."""
