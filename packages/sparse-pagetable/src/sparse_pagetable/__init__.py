"""Map the token positions that sparse attention selects to cache slots."""

from . import compat, reference
from ._compact import compact
from ._lookup import lookup

__all__ = ["compact", "compat", "lookup", "reference"]
__version__ = "0.1.0"
