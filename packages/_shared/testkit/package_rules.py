"""The rules for a package as a whole. A subclass sets `package` and `call`, a small call of it as source text."""

import inspect
from operator import attrgetter

import pytest
import torch

from testkit.readme import run_examples, run_python
from testkit.runtime import forget_plans
from testkit.signatures import keeps_signature, public_functions, signature_line, undocumented_parameters


@pytest.mark.core
@pytest.mark.not_for_sanitizer
class PackageRules:
    def test_import_is_silent_and_needs_neither_triton_nor_a_gpu(self):
        process = run_python(
            "import sys, warnings\n"
            "sys.modules['triton'] = None\n"
            "import torch\n"
            "warnings.simplefilter('error')\n"
            f"import {self.package.__name__} as package\n"
            "assert not torch.cuda.is_initialized()\n"
            "assert 'torch._dynamo' not in sys.modules\n"  # which is slow to import, and imports Triton
            "backend = 'auto'\n"
            f"{self.call}\n"
        )
        assert (process.returncode, process.stdout, process.stderr) == (0, "", "")

    def test_triton_says_how_to_enable_it_where_it_cannot_run(self, monkeypatch):
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        forget_plans()
        with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
            exec(self.call, {"torch": torch, "package": self.package, "backend": "triton"})

    def test_reference_has_every_operation_with_the_same_parameters(self):
        for name in set(self.package.__all__) - {"compat", "precompile", "reference"}:
            public, reference = (
                [(p.name, p.kind, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]
                for module in (self.package, self.package.reference)
            )
            assert [parameter for parameter in public if parameter[0] != "backend"] == reference

    def test_signatures_keep_those_of_every_release(self, request):
        """`signatures.txt` only grows: each release adds its new and changed lines."""
        lines = request.path.with_name("signatures.txt").read_text().splitlines()
        released, functions = [line for line in lines if "(" in line], public_functions(self.package)
        assert [line for line in released if not keeps_signature(functions[line.partition("(")[0]], line)] == []
        if request.config.getoption("--releasing"):
            assert [line for each in functions.items() if (line := signature_line(*each)) not in released] == []

    def test_docstrings_give_every_argument_and_shape(self):
        missing = {}
        for name, function in public_functions(self.package).items():
            owner = attrgetter(name.rpartition(".")[0])(self.package) if "." in name else None
            described = owner if inspect.isclass(owner) else function  # a class's methods share their arguments
            if parameters := undocumented_parameters(function, inspect.getdoc(described)):
                missing[name] = parameters
        assert not missing

    def test_a_star_import_of_the_drop_ins_hides_no_engine(self):
        compat = self.package.compat
        assert not [name for name in compat.__all__ if inspect.ismodule(getattr(compat, name))]

    def test_readme_examples_run(self, request):
        run_examples(request.path.parent.parent / "README.md")
