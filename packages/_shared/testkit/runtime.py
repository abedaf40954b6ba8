"""Every imported package's copy of the shared run-time code."""

import sys


def runtime_modules(name):
    return [module for path, module in list(sys.modules.items()) if path.endswith(f"._runtime.{name}")]


def forget_plans():
    for module in runtime_modules("plans"):
        module.forget()
