"""The parts of `reference.py`: plain PyTorch, with no checks."""
