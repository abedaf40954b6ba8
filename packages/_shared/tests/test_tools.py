"""The checks that other checks rely on can themselves fail."""

import pytest
import torch
import triton
import triton.language as tl

from benchkit.report import table
from mutate import complaints, excused_mutants, mutants_in
from races import errors_in, specialized_kernels
from release import PACKAGES, PACKAGES_FOLDER
from sync import sync
from testkit.buffers import Arena
from testkit.examples import Example
from testkit.operation_rules import OperationRules
from testkit.sass import operands_carried_into_loops, reads_of_unset_registers
from testkit.signatures import keeps_signature, undocumented_parameters


def test_sync_copies_what_a_package_imports_and_removes_the_rest(tmp_path):
    files = {
        "_shared/_runtime/__init__.py": "",
        "_shared/_runtime/a.py": "def later():\n    from . import b",
        "_shared/_runtime/b.py": "",
        "_shared/_runtime/unused.py": "from .a import later",
        "p/src/p/__init__.py": "",
        "p/src/p/_kernels/deep/kernel.py": "from ..._runtime.a import later",
        "p/src/p/_runtime/a.py": "edited",
        "p/src/p/_runtime/unused.py": "",
    }
    for file, text in files.items():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(text)
    for write in (False, True):
        assert [path.stem for path in sync(tmp_path, write=write)] == ["__init__", "a", "b", "unused"]
    assert sync(tmp_path, write=False) == []
    assert {path.stem for path in (tmp_path / "p/src/p/_runtime").iterdir()} == {"__init__", "a", "b"}


def test_guard_bands_notice_a_write_between_rows():
    arena = Arena("cpu")
    view = arena.place(torch.zeros(2, 2), "sliced")
    arena.check_guards()
    view.as_strided((1,), (1,), view.storage_offset() + 2).zero_()
    with pytest.raises(AssertionError, match="written outside"):
        arena.check_guards()


@pytest.mark.skipif(torch.cuda.is_available(), reason="checks the interpreter")
@pytest.mark.parametrize(("start", "stride", "hint"), [(1, 1, "divisibility"), (4, 2, "contiguity")])
def test_the_interpreter_notices_a_false_hint(start, stride, hint):
    @triton.jit
    def read(pointer, start, stride):
        tl.load(tl.max_contiguous(pointer + tl.multiple_of(start, 4) + tl.arange(0, 8) * stride, 4))

    read[(1,)](torch.zeros(32), 4, 1)
    with pytest.raises(Exception, match=f"false hint: tt.{hint}"):
        read[(1,)](torch.zeros(32), start, stride)


@pytest.mark.skipif(torch.cuda.is_available(), reason="checks the interpreter")
@pytest.mark.parametrize("access", ["load", "store", "atomic"])
def test_the_interpreter_notices_an_access_past_a_tensor(access):
    @triton.jit
    def touch(pointer, index, ACCESS: tl.constexpr):
        if ACCESS == "load":
            tl.load(pointer + index)
        elif ACCESS == "store":
            tl.store(pointer + index, 1.0)
        else:
            tl.atomic_add(pointer + index, 1.0)

    tensor = torch.zeros(8)[:4]
    touch[(1,)](tensor, 3, access)
    with pytest.raises(Exception, match=f"{access} outside every tensor"):
        touch[(1,)](tensor, 4, access)


def test_an_integer_input_of_any_name_counts_as_indices():
    tensors = {name: torch.arange(2) for name in ("new_option", "parents", "out")} | {"x": torch.ones(2)}
    assert Example("e", print, dict, writes=("parents",)).indices_among(tensors) == ["new_option"]


def test_no_class_of_rules_has_a_mark():
    """Its subclasses would give the mark to every other rule, and a session could then skip them all."""
    assert [rules for rules in OperationRules.__mro__ if "pytestmark" in vars(rules)] == []


def test_an_excuse_is_stale_once_its_mutant_is_caught_or_gone():
    caught = {"a": True, "b": False, "c": False, "d": True}
    assert complaints(caught, {"a", "b", "gone"}) == ["no test notices: c", "stale excuse: a", "stale excuse: gone"]
    assert complaints(caught, {"b", "c"}) == []


@pytest.mark.parametrize("package", PACKAGES)
def test_every_excuse_names_a_mutant(package):
    assert excused_mutants(package) <= {mutant.name for mutant in mutants_in(PACKAGES_FOLDER / package / "src")}


@pytest.mark.parametrize(
    ("function", "keeps"),
    [
        (lambda x, n=1, *, new=None, fill=True: None, True),
        (lambda x, n=1, *, new, fill=True: None, False),
        (lambda x, new=None, n=1, *, fill=True: None, False),
        (lambda x, n=2, *, fill=True: None, False),
        (lambda y, n=1, *, fill=True: None, False),
        (lambda x, n=1: None, False),
    ],
)
def test_only_a_new_keyword_option_keeps_a_signature(function, keeps):
    assert keeps_signature(function, "f(x, n=1, *, fill=True)") == keeps


def test_a_missing_argument_or_shape_is_noticed_in_a_docstring():
    def function(x: torch.Tensor, y: torch.Tensor, n: int, m: int): ...

    docstring = (
        "Add.\n\nArgs:\n    x: float32,\n        `[n]`.\n    y: floats.\n    n: a size.\n\nReturns:\n    m: `[n]`."
    )
    assert undocumented_parameters(function, docstring) == ["y", "m"]


def test_a_missed_target_is_published_as_missed():
    row = {"name": "w", "ours": 12.0, "copy": 10.0, "peers": {"P": 24.0}, "targets": {"copy": 1.12, "P": 1.03}}
    row["memory"] = {"ratio": 1.5, "limit": 1.1}
    text = table({"gpu": "G", "torch": "2", "triton": "3", "rows": [row], "host_rows": []})
    assert "**missed: 1.20 x copy (at most 1.12)**; 2.00 x as fast as P (at least 0.97)" in text
    assert "**missed: peak memory 1.50 x results (at most 1.10)**" in text


@pytest.mark.parametrize(
    "fault", [{"new_size": 21.0}, {"longest": 5001}, {"new_kernels": 1}, {"new_plans": 1}], ids=str
)
def test_a_slow_sweep_of_sizes_is_published_as_missed(fault):
    def published(sweep):
        row = {"name": "w", "ours": 10.0, "add": 6.0, "peers": {}, "targets": {"add": 2}, "sweep": sweep}
        return table({"gpu": "G", "torch": "2", "triton": "3", "rows": [], "host_rows": [row]})

    sweep = {"new_size": 11.0, "longest": 90.0, "new_kernels": 0, "new_plans": 0}
    assert "missed" not in published(sweep)
    assert "missed" in published(sweep | fault)


def test_an_operand_that_is_set_before_its_loop_is_noticed():
    first, second = (f"HGMMA.64x64x16.F32 {registers}, gdesc[UR20], RZ;" for registers in ("R24, R88", "R56, R88"))
    pack = "F2FP.F16.F32.PACK_AB R88, R25, R24;"
    assert operands_carried_into_loops([pack, ".L_x_1:", first, pack, second, "@!P4 BRA `(.L_x_1)"]) == [first]


def test_a_register_that_nothing_has_set_is_noticed():
    good = [
        "ULDC.64 UR6, c[0x0][0x208]",
        "UIADD3 UR10, UP1, UR7, 0x20, URZ",
        "R2UR UR11, R2",
        "HGMMA R24, R8, gdesc[UR8]",
    ]
    bad = ["UIADD3 UR19, UP1, UR8, 0x20, URZ", "HGMMA R24, R8, gdesc[UR16].tnspB"]
    assert reads_of_unset_registers(good + bad) == bad


def test_only_races_in_tritons_own_code_are_ignored():
    kernel = "hopper_sparse_attention_kernel"
    own = f"Read access at {kernel}+0x120 in {specialized_kernels()[kernel]}"
    other_line, other_file = own + "0", own.replace("attention.py", "rows.py")
    write = f"Write access at {kernel}+0x7b50 in attention.py:5"

    def report(*accesses):
        return "========= Error: Race reported between " + "\n=========     and ".join(accesses) + "\n========= \n"

    summary = "========= RACECHECK SUMMARY: 2 hazards displayed (2 errors, 0 warnings)\n"
    assert errors_in(report(own, write) + report(write, own, own) + summary) == []
    assert errors_in(report(own, write) + summary) == ["racecheck counts 2 errors, but its report shows 1"]
    assert len(errors_in(report(other_line, write) + report(write, own, other_file) + report(write, write))) == 3
    assert len(errors_in("========= Internal Sanitizer Error: out of memory\n")) == 1
    assert "topk_kernel" not in specialized_kernels()
