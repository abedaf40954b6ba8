"""A package's public signatures as lines of text, to compare with those that were released."""

import inspect


def signature_line(name, function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return f"{name}{inspect.Signature(parameters)}"


def public_signatures(owner, prefix=""):
    """`reference` is left out, since another test ties it to the operations."""
    names = owner.__all__ if inspect.ismodule(owner) else [name for name in dir(owner) if not name.startswith("_")]
    if prefix == "compat." and hasattr(owner, "__path__"):  # whose modules are public too
        names = [*names, *(name for name, _ in inspect.getmembers(owner, inspect.ismodule) if not name.startswith("_"))]
    for name in sorted(set(names) - {"reference"}):
        member = getattr(owner, name)
        if inspect.ismodule(member) or inspect.isclass(member):
            yield from public_signatures(member, f"{prefix}{name}.")
        elif callable(member):
            yield signature_line(prefix + name, member)
