import pytest
import torch

from kv_copy import check_slots, reference
from kv_copy._check_slots import _ANCHOR


@pytest.mark.parametrize(
    ("slots", "skip_slot", "message"),
    [
        ([], None, None),
        ([7, -1, 0, -1, -5], None, None),
        ([0, 3, 0], 0, None),
        ([8, 8], 8, None),
        ([1, 8, 1], None, r"slots\[1\] must be less than the 8 slots of the cache, got 8"),
        ([2**32], None, r"slots\[0\] must be less than the 8 slots of the cache, got 4294967296"),
        ([5, 3, 3, 5, 9, 3], None, r"slots\[2\] must not repeat an earlier slot, got 3, which is also slots\[1\]"),
    ],
)
def test_names_the_first_bad_slot(slots, skip_slot, message, backend, place):
    slots = place(torch.tensor(slots, dtype=torch.int64))
    for check, options in ((check_slots, {"backend": backend}), (reference.check_slots, {})):
        if message is None:
            assert check(slots, 8, skip_slot=skip_slot, **options) is None
        else:
            with pytest.raises(ValueError, match=message):
                check(slots, 8, skip_slot=skip_slot, **options)


def test_one_repeat_among_many_slots(backend, device):
    count = 2**20 if device.type == "cuda" else 2000
    slots = torch.randperm(count, device=device) * 2**20
    check_slots(slots, 2**62, backend=backend)
    slots[-5] = slots[-300] = slots[7]
    with pytest.raises(ValueError, match=rf"slots\[{count - 300}\] must not repeat .* also slots\[7\]"):
        check_slots(slots, 2**62, backend=backend)


def test_a_compiled_check_still_raises(device, trace):
    compiled = trace(lambda pairs: check_slots(pairs // 2, 4))  # nothing else uses these slots
    compiled(torch.tensor([0, 2], device=device))
    with pytest.raises(ValueError, match="must not repeat"):
        compiled(torch.tensor([2, 3], device=device))


def test_opcheck(device):
    arguments = _ANCHOR, torch.tensor([0, 1], device=device), 4, None, "triton"
    assert set(torch.library.opcheck(torch.ops.kv_copy.check_slots.default, arguments).values()) == {"SUCCESS"}
