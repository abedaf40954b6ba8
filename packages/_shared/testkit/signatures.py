"""A package's public functions, their signatures as lines of text, and what their docstrings leave out."""

import inspect
import re


def public_functions(owner, prefix=""):
    """By name. `reference` is left out, since another test ties it to the operations."""
    names = owner.__all__ if inspect.ismodule(owner) else [name for name in dir(owner) if not name.startswith("_")]
    if prefix == "compat." and hasattr(owner, "__path__"):  # whose modules are public too
        names = [*names, *(name for name, _ in inspect.getmembers(owner, inspect.ismodule) if not name.startswith("_"))]
    functions = {}
    for name in sorted(set(names) - {"reference"}):
        member = getattr(owner, name)
        if inspect.ismodule(member) or inspect.isclass(member):
            functions |= public_functions(member, f"{prefix}{name}.")
        elif callable(member):
            functions[prefix + name] = member
    return functions


def signature_line(name, function, without=()):
    parameters = (each for each in inspect.signature(function).parameters.values() if each.name not in without)
    return f"{name}{inspect.Signature([each.replace(annotation=each.empty) for each in parameters])}"


def keeps_signature(function, released):
    """Whether it differs from a released line only by new keyword-only options that have defaults."""
    name, _, parameters = released.partition("(")
    options = {
        each.name
        for each in inspect.signature(function).parameters.values()
        if each.kind is each.KEYWORD_ONLY and each.default is not each.empty
    }
    return signature_line(name, function, without=options - set(re.findall(r"(\w+)=", parameters))) == released


def undocumented_parameters(function, docstring):
    """Those with no entry under `Args:`, and the tensors whose entry has no shape such as `[tokens, dim]`."""
    section = re.search(r"(?ms)^Args:\n(.*?)(?=^\S|\Z)", docstring or "")
    entries = dict(re.findall(r"(?ms)^    \**(\w+): (.*?)(?=^    \S|\Z)", section[1] if section else ""))
    return [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in entries
        or ("Tensor" in str(parameter.annotation) and not re.search(r"`\[|any shape", entries[name]))
    ]
