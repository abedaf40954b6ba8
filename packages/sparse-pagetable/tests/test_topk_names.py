"""vLLM's and SGLang's names for the top k, each on one small call. `test_topk.py` tests their ranking."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch

import sparse_pagetable
from sparse_pagetable._engine_topk import engine_topk
from sparse_pagetable.compat import sglang, vllm
from testkit.buffers import assert_same_bits
from testkit.examples import map_tensors, tensors_of, to_device
from testkit.runtime import count_plans, forget_plans

INF, NAN = math.inf, math.nan


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


SCORES = torch.tensor(
    [[9, 8, 7, 1, 3, 2], [0, -INF, -INF, -INF, 5, 0], [INF, INF, 1, NAN, INF, 9], [1, 2, NAN, 4, 5, 6]]
)
LENGTHS, BEST = ints([6, 4, 5, 0]), [[0, 1], [0, 1], [0, 3], [-1, -1]]
STARTS, SPANS, BEST_FROM_STARTS = ints([3, 1, 2, 5]), ints([3, 3, 3, 1]), [[1, 2], [0, 1], [1, 2], [0, -1]]
OFFSETS, SHIFTED = ints([10, 20, 30, 40]), [[11, 12], [20, 21], [31, 32], [40, -1]]
TABLE, OUT = ints([[10 * row + column for column in range(6)] for row in (1, 2, 3, 4)]), ints([[77, 77]] * 4)

PER_ROW = {"logits": SCORES, "raw_topk_indices": OUT, "num_rows": 4, "stride0": 6, "stride1": 1, "topk_tokens": 2}
PREFILL = PER_ROW | {"cu_seqlen_ks": STARTS, "cu_seqlen_ke": STARTS + SPANS}
DECODE = {"logits": SCORES, "lengths": LENGTHS, "output": OUT, "workspace": torch.zeros(9).byte(), "k": 2}
FAST = {"score": SCORES, "lengths": SPANS, "topk": 2, "row_starts": STARTS}
FUSED = FAST | {"page_table_size_1": TABLE, "cu_seqlens_q": ints([0, 0, 3, 3, 4])}
PAGES = {"scores": SCORES, "page_tables": TABLE, "out_page_indices": OUT, "page_size": 2}
PAGED = PAGES | {"seq_lens": LENGTHS, "metadata": ints([[0, 0]] * 5)}
PACKED = PAGES | {"seq_lens": SPANS, "row_starts": STARTS}
RAGGED = {"scores": SCORES, "seq_lens": SPANS, "out_offsets": OFFSETS, "out_indices": OUT, "row_starts": STARTS}

OUTPUTS = ("raw_topk_indices", "output", "out_page_indices", "out_raw_indices", "out_indices")
UNUSED = ("workspace", "metadata")


@dataclass
class Case:
    function: Callable
    variant: str
    arguments: dict
    expected: list
    also_expected: list = field(default_factory=list)  # in a second output

    def __str__(self):
        return f"{self.function.__name__} {self.variant}".strip()

    def check(self, given, returned):
        outputs = [given[name] for name in OUTPUTS if name in given]
        assert (returned is None) == bool(outputs)
        assert [row for each in outputs or [returned] for row in each.tolist()] == self.expected + self.also_expected


CASES = [
    Case(vllm.top_k_per_row_prefill, "", PREFILL, BEST_FROM_STARTS),
    Case(
        vllm.top_k_per_row_decode,
        "1-D",
        PER_ROW | {"next_n": 2, "seq_lens": ints([5, 1])},
        [[0, 1], [0, 4], [-1, -1], [0, -1]],
    ),
    Case(vllm.top_k_per_row_decode, "2-D", PER_ROW | {"next_n": 2, "seq_lens": LENGTHS.view(2, 2)}, BEST),
    Case(vllm.persistent_topk, "", DECODE | {"max_seq_len": 3}, [[0, 1], [0, 1], [0, 1], [-1, -1]]),
    Case(vllm.cooperative_topk, "", DECODE | {"lengths": LENGTHS.view(2, 2), "max_seq_len": 3}, BEST),
    Case(sglang.fast_topk_v2, "", FAST, BEST_FROM_STARTS),
    Case(sglang.fast_topk_transform_fused, "prefill", FUSED, [[21, 22], [20, 21], [21, 22], [40, -1]]),
    Case(
        sglang.fast_topk_transform_fused,
        "decode",
        FUSED | {"lengths": LENGTHS, "row_starts": None},
        [[10, 11], [20, 21], [30, 33], [-1, -1]],
    ),
    Case(
        sglang.fast_topk_transform_fused,
        "drafts",
        FUSED | {"lengths": LENGTHS, "row_starts": None, "cu_seqlens_q": ints([0, 2, 4])},
        [[10, 11], [10, 11], [20, 23], [-1, -1]],
    ),
    Case(sglang.fast_topk_transform_ragged_fused, "", FAST | {"topk_indices_offset": OFFSETS}, SHIFTED),
    Case(
        sglang.topk_transform_paged_v2,
        "",
        PAGED | {"out_raw_indices": OUT},
        [[20, 21], [40, 41], [60, 63], [-1, -1]],
        BEST,
    ),
    Case(sglang.topk_transform_paged_v2, "with no table", PAGED | {"page_tables": None, "deterministic": True}, BEST),
    Case(sglang.topk_transform_ragged_v2, "", RAGGED, SHIFTED),
    Case(
        sglang.topk_transform_packed_v2,
        "",
        PACKED | {"row_to_batch": ints([3, 3, 0, 1])},
        [[81, 82], [80, 81], [21, 22], [40, -1]],
    ),
]
CASE_NAMED = {str(case): case for case in CASES}


@pytest.fixture(params=CASES, ids=str)
def case(request):
    return request.param


@pytest.mark.parametrize("layout", ["contiguous", "stepped"])
def test_results(case, layout, place):
    given = map_tensors(case.arguments, lambda name, tensor: place(tensor, layout))
    if "stride0" in given:
        given["stride0"], given["stride1"] = given["logits"].stride()
    case.check(given, case.function(**given))
    for name, tensor in tensors_of(case.arguments).items():
        if name not in OUTPUTS:
            assert_same_bits(given[name], tensor)


def test_results_of_the_torch_back_end(case, monkeypatch):
    monkeypatch.setattr(sparse_pagetable._runtime.operation, "uses_triton", lambda backend, device: False)
    forget_plans()
    given = to_device(case.arguments, "cpu")
    case.check(given, case.function(**given))


def test_traces(case, device, trace):
    given = to_device(case.arguments, device)
    case.check(given, trace(case.function)(**given))


def test_refusals_use_the_callers_names_and_write_nothing(case, device):
    given = to_device(case.arguments, device)
    for name, value in given.items():
        if name in UNUSED or value is None or (case.function, name) == (vllm.cooperative_topk, "max_seq_len"):
            continue
        faults = ["1", value.double(), value[None, None]] if isinstance(value, torch.Tensor) else ["1", 2.5]
        for fault in faults:
            with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
                case.function(**given | {name: fault})
    assert all(given[name].tolist() == OUT.tolist() for name in OUTPUTS if name in given)


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        ("top_k_per_row_prefill", "cu_seqlen_ks", None),
        ("top_k_per_row_prefill", "raw_topk_indices", None),
        ("top_k_per_row_prefill", "raw_topk_indices", ints([[0, 0, 0]] * 4)),
        ("top_k_per_row_prefill", "num_rows", 5),
        ("top_k_per_row_prefill", "stride0", 5),
        ("top_k_per_row_prefill", "stride1", 2),
        ("top_k_per_row_decode 1-D", "raw_topk_indices", None),
        ("top_k_per_row_decode 1-D", "next_n", 0),
        ("top_k_per_row_decode 1-D", "topk_tokens", 8193),
        ("top_k_per_row_decode 2-D", "seq_lens", ints([[5], [1]])),
        ("persistent_topk", "output", None),
        ("persistent_topk", "max_seq_len", -1),
        ("fast_topk_v2", "lengths", None),
        ("fast_topk_transform_fused prefill", "page_table_size_1", None),
        ("fast_topk_transform_fused prefill", "cu_seqlens_q", None),
        ("fast_topk_transform_ragged_fused", "topk_indices_offset", None),
        ("topk_transform_paged_v2", "page_tables", TABLE[:3]),
        ("topk_transform_paged_v2", "out_page_indices", ints([[0] * 8193] * 4)),
        ("topk_transform_paged_v2 with no table", "out_raw_indices", OUT),
        ("topk_transform_ragged_v2", "out_offsets", None),
        ("topk_transform_packed_v2", "page_tables", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused(case, name, value, device):
    case = CASE_NAMED[case]
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        case.function(**to_device(case.arguments | {name: value}, device))


@pytest.mark.parametrize("case", CASES[:3], ids=str)
@pytest.mark.parametrize("num_rows", [0, 1, 3])
def test_vllm_leaves_the_rows_past_num_rows(case, num_rows, device):
    given = to_device(case.arguments, device) | {"num_rows": num_rows}
    case.function(**given)
    assert given["raw_topk_indices"].tolist() == case.expected[:num_rows] + OUT[num_rows:].tolist()


def test_an_offset_gives_no_slot_outside_int32(backend, device):
    scores, lengths = torch.zeros(4, 2, device=device), torch.full((4,), 2, device=device)
    offsets = torch.tensor([2**31 - 1, -1, 2**32, 2**63 - 1], device=device)
    slots = engine_topk(scores, 2, lengths, offsets=offsets, backend=backend)
    assert slots.tolist() == [[2**31 - 1, -1], [-1, 0], [-1, -1], [-1, -1]]


def test_a_plan_has_the_shape_that_sglang_checks(device, trace):
    lengths = LENGTHS.to(device)
    for plan in sglang.plan_topk_v2(lengths), trace(sglang.plan_topk_v2)(lengths):
        assert (plan.shape, plan.dtype, plan.device) == ((5, 2), torch.int32, device)
    assert sglang.plan_topk_v2(lengths, 100, out=plan) is plan
    with pytest.raises(ValueError, match="out must have shape"):
        sglang.plan_topk_v2(lengths[1:], out=plan)


@pytest.mark.compiler
def test_after_precompile_a_call_is_one_launch_and_nothing_else(case, offline):
    driver, given = offline(compiling=False), to_device(case.arguments, "cpu")
    sparse_pagetable.precompile(case.function, **given)
    plans, driver.looked_up = count_plans(), []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        case.function(**given)
    assert (len(driver.launches), count_plans(), driver.looked_up) == (1, plans, [])
    views, poisoned_results = {"slice", "as_strided", "flatten", "view"}, {"empty", "empty_strided", "set_", "fill_"}
    assert {event.name.removeprefix("aten::") for event in profile.events()} <= views | poisoned_results


@pytest.mark.gpu
@pytest.mark.allocator
def test_a_graph_replays_with_new_values(case, device):
    static = map_tensors(case.arguments, lambda name, tensor: torch.zeros_like(tensor, device=device))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        returned = case.function(**static)
    for name, tensor in tensors_of(case.arguments).items():
        static[name].copy_(tensor)
    graph.replay()
    case.check(static, returned)
