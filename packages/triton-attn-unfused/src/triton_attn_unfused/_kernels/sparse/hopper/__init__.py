"""Sparse MLA attention for Hopper, in Gluon. Import it only where `runs_gluon` holds."""
