"""Generated calls, held to the reference.

A package's strategy draws an operation's settings and returns an `Example` of them. The rule here draws the rest: each
tensor's layout, the index dtypes, how many indices are hostile, whether to pass `out`, and the sizes.
"""

import torch
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st

from testkit.buffers import CACHING_ALLOCATOR, Arena, Layout, assert_same_bits
from testkit.examples import INDEX_TYPES, hostile_indices, is_out, map_tensors, random_cu_seqlens, tensors_of

ON_GPU = torch.cuda.is_available()
EXAMPLES_PER_SEED = 10 if ON_GPU else 6
# Settings cost a GPU a compilation, and calls next to nothing. Later calls also take the remembered launch.
REPEATS = 8 if ON_GPU and CACHING_ALLOCATOR else 2

SIZE_OF_A_CALL = st.sampled_from([*range(1, 161), *[0, 1, 2] * 3])  # `st.integers` would favour its bounds too much

FLOATS = st.sampled_from([torch.float16, torch.bfloat16, torch.float32])
INDEX_DTYPES = st.sampled_from(INDEX_TYPES)
SKIP_SLOTS = st.none() | st.integers(-1, 5)
_ODD_LAYOUTS = st.builds(
    Layout,
    order=st.permutations(range(6)).map(tuple) | st.just(Layout().order),
    gap=st.sampled_from([0, 1, 3, 16]),
    step=st.sampled_from([1, 1, 2]),
    shift=st.sampled_from([0, 1, 2, 3, 8]),
)


def optional(strategy):
    return st.none() | strategy


def widths(*usual, most):
    """Those that models have, and any other."""
    return st.sampled_from(usual) | st.integers(0, most)


def wide_ranging(shape, dtype):
    return (torch.randn(shape) * 10 ** (7 * torch.rand(shape) - 4)).to(dtype)


@st.composite
def table_rows(draw, queries):
    """A page table's number of rows, and a function that makes the argument by which queries find theirs."""
    way = draw(st.sampled_from(["in order", "rows", "cu_seqlens"]))
    requests = queries + draw(st.integers(0, 1)) if way == "in order" else draw(st.integers(1, 5))

    def make():
        if way == "rows":
            return {way: torch.randint(-1, requests + 1, (queries,), dtype=torch.int32)}
        return {way: random_cu_seqlens(requests, queries)} if way == "cu_seqlens" else {}

    return requests, make


def _with_hostile(name, indices, dtype, share):
    values = torch.tensor(hostile_indices(10**6, dtype), dtype=dtype)
    mixed = torch.where(torch.rand(indices.shape) < share, values[torch.randint(len(values), indices.shape)], indices)
    return mixed.sort().values if name == "cu_seqlens" else mixed  # decreasing totals give unspecified results


def _check_call(example, arguments, layouts, broadcast, device):
    def place(name, tensor):
        stored = {name: tensor[:1] if name == broadcast else tensor}
        return example.placed(stored, arena.place, layouts[name])[name].expand(tensor.shape)

    arena = Arena(device)
    placed = map_tensors(arguments, place)
    before = map_tensors(placed, lambda name, tensor: tensor.cpu().clone())
    expected = example.expected({name: value for name, value in before.items() if name != "out"})
    example.assert_matches(example.outcome(placed, backend="triton"), expected)
    arena.check_guards()
    for name, tensor in tensors_of(placed).items():
        if name not in example.writes and not is_out(name):
            assert_same_bits(tensor, tensors_of(before)[name])
    return all(tensor.numel() for tensor in tensors_of(placed).values())


def _check_example(example, draw, device, sizes):
    """Return how many of the calls had no empty tensor, since only those are counted."""
    prepare = example.with_out if draw(st.booleans(), label="out") else dict
    tensors = tensors_of(prepare(example.make(2)))
    usual = st.just(Layout())
    layout = draw(st.sampled_from([usual, usual | _ODD_LAYOUTS, _ODD_LAYOUTS]))  # fast paths need all to be usual
    layouts = {name: draw(layout, label=name) for name in tensors}
    indices = example.indices_among(tensors)
    index_dtypes = {name: draw(INDEX_DTYPES, label=name) for name in indices}
    repeatable = [name for name, tensor in tensors.items() if tensor.ndim and example.may_repeat(name)]
    broadcast = draw(st.sampled_from([None] * 3 * max(len(repeatable), 1) + repeatable), label="broadcast")

    compared = 0
    for _ in range(sizes):
        size = draw(SIZE_OF_A_CALL, label="size")
        share = draw(st.sampled_from([0, 0.1, 0.6]), label="hostile share")
        for _ in range(REPEATS):
            arguments = example.make(size)
            arguments |= {name: _with_hostile(name, arguments[name], index_dtypes[name], share) for name in indices}
            note(map_tensors(arguments, lambda name, tensor: f"{tensor.dtype}{list(tensor.shape)}"))
            compared += _check_call(example, prepare(arguments), layouts, broadcast, device)
    return compared


class PropertyRules:
    """A subclass is parametrised over `strategy`, each of which gives `Example`s of one operation."""

    def test_generated_calls_match_the_reference(self, strategy, generator_seed, device, record_property, pytestconfig):
        # Nothing is shrunk: each attempt may compile a kernel, and a bad access spoils the process's GPU context.
        @seed(f"{strategy.__name__} {generator_seed}")
        @settings(
            max_examples=EXAMPLES_PER_SEED,
            phases=[Phase.generate],
            deadline=None,
            database=None,
            suppress_health_check=[HealthCheck.too_slow],
        )
        @given(strategy(), st.integers(0, 2**32), st.data())
        def check(example, values_seed, data):
            torch.manual_seed(values_seed)
            calls.append(_check_example(example, data.draw, device, pytestconfig.getoption("--sizes")))

        calls = []
        check()
        record_property("generated calls", sum(calls[1:]))  # every seed starts with the same, simplest example
