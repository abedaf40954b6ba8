"""Paged attention for Hopper, in Gluon. Import it only where `runs_gluon` holds."""
