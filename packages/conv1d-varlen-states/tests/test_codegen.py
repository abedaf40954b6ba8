import pytest
import torch

from conv1d_varlen_states import last_states
from testkit.compiler_rules import assert_wide_copies

pytestmark = pytest.mark.compiler


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_states_move_16_bytes_at_a_time_without_fp8_units(dtype, offline):
    driver = offline("sm_80")
    last_states(torch.zeros(9, 1536, dtype=dtype), torch.tensor([0, 4, 9]), 3)
    assert_wide_copies(driver)
