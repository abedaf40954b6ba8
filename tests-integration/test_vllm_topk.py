"""sparse-pagetable's names for vLLM's top k, against vLLM's own operators on the same arguments."""

import pytest
import torch

from sparse_pagetable.compat import vllm

pytestmark = [pytest.mark.gpu, pytest.mark.peers]

UNWRITTEN = -7


def distinct(rows, width):
    return torch.special.ndtri((torch.rand(rows, width).argsort(1) + 0.5) / width)


def with_share(scores, share, value):
    return scores.masked_fill(torch.rand(scores.shape) < share, value)


# vLLM's per-row kernels order NaN by its bits, so these have the usual one, whose sign is clear.
SCORES = {
    "distinct": distinct,
    "tied": lambda rows, width: (8 * torch.randn(rows, width)).round() + 0.0,
    "mostly -inf": lambda rows, width: with_share(distinct(rows, width), 1 - 100 / width, -torch.inf),
    "NaN and inf": lambda rows, width: with_share(
        with_share(distinct(rows, width), 50 / width, torch.inf), 50 / width, torch.nan
    ),
}


@pytest.fixture(params=SCORES)
def kind(request):
    return request.param


def lengths_around(k, rows, most):
    """Empty, short, just too long to keep whole, full, and then any."""
    return torch.cat([torch.tensor([0, 1, k - 1, k, k + 1, most]), torch.randint(most + 1, (rows - 6,))]).int()


@pytest.fixture
def compare(cuda_peers, kind, device):
    """`arguments` takes an output, and gives all the operator's arguments. `starts` and `lengths` say what it ranks."""

    def compare(name, arguments, logits, starts, lengths, k):
        ours, theirs = torch.full((2, len(logits), k), UNWRITTEN, dtype=torch.int32, device=device)
        getattr(vllm, name)(*arguments(ours))
        getattr(cuda_peers.vllm_operators()._C, name)(*arguments(theirs))
        valid, chosen = torch.arange(k, device=device) < lengths[:, None], []
        for positions in ours, theirs:
            assert torch.where(valid, (positions >= 0) & (positions < lengths[:, None]), positions == -1).all()
            in_order = positions.sort().values
            assert not ((in_order[:, 1:] == in_order[:, :-1]) & (in_order[:, 1:] >= 0)).any()
            scores = logits.gather(1, torch.where(valid, starts[:, None] + positions, 0).long())
            chosen.append(scores.where(valid, 0).float().sort().values)
        # Among equal scores vLLM may choose any.
        torch.testing.assert_close(*chosen, rtol=0, atol=0, equal_nan=True)
        if kind == "distinct" and logits.dtype == torch.float32:
            assert torch.equal(ours.sort().values, theirs.sort().values)

    return compare


@pytest.mark.parametrize(("width", "k"), [(5003, 512), (30000, 2048), (100000, 2048)])
def test_prefill(width, k, kind, compare, device):
    rows = 24
    logits = SCORES[kind](rows, width + 8).to(device)[:, :width]
    lengths = lengths_around(k, rows, width).to(device)
    starts = (torch.rand(rows, device=device) * (width - lengths)).int()
    ends = starts + lengths

    def arguments(out):
        return logits, starts, ends, out, rows, *logits.stride(), k

    compare("top_k_per_row_prefill", arguments, logits, starts, lengths, k)


@pytest.mark.parametrize(("next_n", "ndim"), [(1, 1), (3, 1), (3, 2)])
@pytest.mark.parametrize(("width", "k"), [(8192, 512), (65536, 2048), (262144, 1000)])  # vLLM has a kernel for each
def test_decode(width, k, next_n, ndim, kind, compare, device):
    if kind == "mostly -inf" and width > 8192:
        pytest.skip("vLLM's kernels for long rows pad with the least finite float, which then beats a real -inf")
    rows = 8 * next_n
    logits = SCORES[kind](rows, width).to(device)
    if ndim == 2:
        lengths = lengths_around(k, rows, width).to(device)
        seq_lens = lengths.view(-1, next_n)
    else:
        seq_lens = lengths_around(k, rows // next_n, width).to(device)
        lengths = (seq_lens[:, None] + torch.arange(1 - next_n, 1, device=device)).clamp(min=0).flatten()

    def arguments(out):
        return logits, next_n, seq_lens, out, rows, *logits.stride(), k

    compare("top_k_per_row_decode", arguments, logits, torch.zeros_like(lengths), lengths, k)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("width", "k"), [(8192, 512), (131072, 2048)])
@pytest.mark.parametrize(
    ("name", "rows", "share"),  # that `max_seq_len` is of the width. With many rows vLLM may not read it
    [
        ("persistent_topk", 8, 0.5),
        ("persistent_topk", 48, 1),
        ("persistent_topk", 80, 1),
        ("cooperative_topk", 8, 0.5),
        ("cooperative_topk", 48, 1),
    ],
)
def test_persistent_and_cooperative(name, rows, share, width, k, dtype, kind, compare, device):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("vLLM's kernels need Hopper's clusters and shared memory")
    logits, given = SCORES[kind](rows, width).to(device, dtype), lengths_around(k, rows, width).to(device)
    workspace, max_seq_len = torch.zeros(2**20, dtype=torch.uint8, device=device), int(share * width)
    lengths = given.clamp(max=max_seq_len) if name == "persistent_topk" else given

    def arguments(out):
        return logits, given.view(-1, 2), out, workspace, k, max_seq_len

    compare(name, arguments, logits, torch.zeros_like(lengths), lengths, k)
