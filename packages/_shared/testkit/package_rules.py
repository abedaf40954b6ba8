"""The rules for a package as a whole. A subclass sets `package` and `call`, a small call of it as source text."""

import inspect
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from testkit.readme import run_examples, run_python
from testkit.runtime import forget_plans
from testkit.signatures import public_signatures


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
        for name in set(self.package.__all__) - {"compat", "reference"}:
            public, reference = (
                [(p.name, p.kind, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]
                for module in (self.package, self.package.reference)
            )
            assert [parameter for parameter in public if parameter[0] != "backend"] == reference

    def test_signatures_are_the_released_ones(self, request):
        """The file may gain a function, or a keyword-only option with a default. Any other change breaks programs."""
        released = request.path.with_name("signatures.txt").read_text().splitlines()
        assert list(public_signatures(self.package)) == released

    @pytest.mark.compiler
    def test_the_bare_launcher_gets_what_this_tritons_wrapper_would_give_it(self, offline):
        from triton.backends.nvidia.driver import CudaLauncher

        offline()
        bare_launcher, calls = import_module(f"{self.package.__name__}._runtime.launch").bare_launcher, []
        wrapper = CudaLauncher.__new__(CudaLauncher)  # its constructor needs the GPU's driver
        vars(wrapper).update(
            dict.fromkeys(["global_scratch_size", "profile_scratch_size", "gsan_enabled"], 0),
            **{name: name for name in ["launch_cooperative_grid", "launch_pdl", "arg_annotations", "kernel_signature"]},
            global_scratch_align=1,
            profile_scratch_align=1,
            launch=lambda *arguments: calls.append(arguments),
        )
        compiled, arguments = SimpleNamespace(run=wrapper, function=5, packed_metadata=(4, 1)), (4096, None, (1, 2))
        launcher, settings, nested = bare_launcher(compiled)
        wrapper(3, 1, 1, 7, 5, (4, 1), None, None, None, *arguments)
        assert launcher is wrapper.launch
        assert calls == [(3, 1, 1, 7, *settings, *((arguments,) if nested else arguments))]
        wrapper.global_scratch_size = 64
        assert bare_launcher(compiled)[0] is wrapper

    def test_readme_examples_run(self, request):
        run_examples(request.path.parent.parent / "README.md")
