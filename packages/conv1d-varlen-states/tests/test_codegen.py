import pytest
import torch

from conv1d_varlen_states import causal_conv1d, last_states
from testkit.compiler_rules import assert_wide_copies

pytestmark = pytest.mark.compiler


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_states_move_16_bytes_at_a_time_without_fp8_units(dtype, offline):
    driver = offline("sm_80")
    last_states(torch.zeros(9, 1536, dtype=dtype), torch.tensor([0, 4, 9]), 3)
    assert_wide_copies(driver)


def test_a_dilated_filter_of_one_tap_compiles(offline):
    driver = offline()
    batch = torch.zeros(2, 8, 0), torch.tensor([1]), torch.zeros(5, 8), torch.tensor([0, 5])
    causal_conv1d(*batch, torch.ones(8, 1), has_initial_state=True, dilation=2)
    assert len(driver.launches) == 1
