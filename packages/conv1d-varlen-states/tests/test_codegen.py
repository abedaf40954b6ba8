import pytest
import torch

from conv1d_varlen_states import causal_conv1d, last_states
from testkit.compiler_rules import assert_wide_copies
from testkit.offline import TARGETS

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


@pytest.mark.parametrize("target", TARGETS)
def test_the_gradient_of_last_states_compiles(target, offline):
    driver, x, initial = offline(target), torch.zeros(9, 64, requires_grad=True), torch.zeros(2, 64, 3)
    last_states(x, torch.tensor([0, 4, 9]), 3, initial_states=initial.requires_grad_()).backward(initial.detach())
    assert driver.kernels[-1].name == "last_states_gradient_kernel"
