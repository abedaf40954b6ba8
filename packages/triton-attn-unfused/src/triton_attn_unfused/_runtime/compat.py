# Generated from packages/_shared/_runtime by `nox -s sync`. Edit it there.
"""Support for adapters that carry another project's names."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Returns = TypeVar("Returns")


def renaming(**their_names: str) -> Callable[[Callable[Parameters, Returns]], Callable[Parameters, Returns]]:
    """Make a refusal, which starts with the name of our parameter, start with the adapter's name for it."""

    def decorate(adapter: Callable[Parameters, Returns]) -> Callable[Parameters, Returns]:
        @wraps(adapter)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returns:
            try:
                return adapter(*args, **kwargs)
            except (TypeError, ValueError) as error:
                name, _, rest = str(error).partition(" ")
                if name in their_names:
                    error.args = (f"{their_names[name]} {rest}",)
                raise

        return call

    return decorate
