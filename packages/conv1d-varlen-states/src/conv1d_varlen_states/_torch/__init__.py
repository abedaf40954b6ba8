"""The steps that the PyTorch references share, and the references of the operations that have no public function."""

from . import engines as engines
from . import training as training
