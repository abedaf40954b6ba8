"""A small serving loop for one hybrid layer, built from all five packages and checked against a dense computation."""
