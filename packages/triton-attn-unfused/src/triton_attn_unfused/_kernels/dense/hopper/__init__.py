"""Dense attention for Hopper, in Gluon. It takes no mask."""
