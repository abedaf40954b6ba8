"""Attention to whole contexts in a paged cache."""
