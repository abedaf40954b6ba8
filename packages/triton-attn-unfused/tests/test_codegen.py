import pytest
import torch

import triton_attn_unfused as attn
from testkit.compiler_rules import assert_wide_copies
from testkit.offline import TARGETS

pytestmark = pytest.mark.compiler


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("dtype", "q_len", "dim"),
    [(torch.bfloat16, 64, 256), (torch.bfloat16, 1, 256), (torch.bfloat16, 64, 576), (torch.float32, 64, 128)],
    ids=str,
)
def test_the_hungriest_tiles_fit_in_shared_memory(dtype, q_len, dim, target, offline):
    driver, k = offline(target), torch.zeros(1, 64, 1, dim, dtype=dtype)
    matrix = torch.zeros(1, 1, q_len, 64)
    attn.attention(k[:, :q_len], k, k, mask=matrix)
    attn.weighted_sum(matrix, k)
    assert len(driver.launches) == 2


def test_aligned_lengths_move_16_bytes_at_a_time(offline):
    driver, q = offline(), torch.zeros(2, 128, 2, 64, dtype=torch.float16)
    scores = attn.scores(q, q)
    assert_wide_copies(driver)
    attn.softmax(scores, causal=True)
    assert_wide_copies(driver)
