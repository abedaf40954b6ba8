"""The checks that other checks rely on can themselves fail."""

import pytest
import torch
import triton
import triton.language as tl

from benchkit.report import table
from races import errors_in, specialized_kernels
from sync import sync
from testkit.buffers import Arena
from testkit.sass import operands_carried_into_loops, reads_of_unset_registers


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
def test_the_interpreter_notices_an_unused_read_past_a_tensor():
    @triton.jit
    def read(pointer, index):
        tl.load(pointer + index)

    tensor = torch.zeros(8)[:4]
    read[(1,)](tensor, 3)
    with pytest.raises(Exception, match="load outside every tensor"):
        read[(1,)](tensor, 4)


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
    assert len(errors_in(report(other_line, write) + report(write, own, other_file) + report(write, write))) == 3
    assert len(errors_in("========= Internal Sanitizer Error: out of memory\n")) == 1
    assert "topk_kernel" not in specialized_kernels()
