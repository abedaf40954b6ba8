"""transformers' masks, without the memory of a `[q_len, k_len]` matrix where options can say the same."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple, cast

import torch
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing


class Packing(NamedTuple):
    """Several sequences in each row of a batch."""

    sequences: torch.Tensor  # [batch, seq]: the number of each token's sequence within its row
    lengths: list[int]  # row after row


class LazyMask(torch.Tensor):
    """Eager attention's additive mask, which is built only if something reads it.

    Many models edit their mask, or add it to scores themselves. They get the real one, and so then does attention.
    """

    options: dict[str, Any]
    packing: Packing | None  # with one, the options hold within each sequence
    build: Callable[[], torch.Tensor]
    built: torch.Tensor | None = None

    def matrix(self) -> torch.Tensor:
        if self.built is None:
            self.built = self.build()
        return self.built

    # These read a tensor's memory without an operator.
    def numpy(self, *, force: bool = False) -> Any:
        return self.matrix().numpy(force=force)

    def tolist(self) -> Any:
        return self.matrix().tolist()

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.matrix().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.matrix().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, arguments: Any, keywords: Any = None) -> Any:  # type: ignore[override]
        def real(given: Any) -> Any:
            if isinstance(given, (list, tuple)):
                return [real(each) for each in given]
            return given.matrix() if isinstance(given, cls) else given

        return operator(*real(arguments), **{name: real(given) for name, given in (keywords or {}).items()})


def _captured(function: Any) -> tuple[Any, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or ())


def _same_code(rule: Any, known: Any) -> bool:
    return getattr(rule, "__code__", None) is known.__code__


def _same_rule(rule: Any, known: Any) -> bool:
    """Whether two mask functions are the same code around the same values."""
    if type(rule) is not type(known):
        return False
    if isinstance(known, FunctionType):
        return _same_code(rule, known) and _same_rule(_captured(rule), _captured(known))
    if isinstance(known, tuple):
        return len(rule) == len(known) and all(map(_same_rule, rule, known))
    return bool(rule == known)


def _unpacked(rule: Any) -> tuple[Any, torch.Tensor | None]:
    """A packed batch's mask function within one sequence, and the number of each token's sequence."""
    parts: tuple[Any, ...] = _captured(rule)[0] if _same_code(rule, masking_utils.and_masks()) else ()
    if len(parts) != 2 or not _same_code(parts[1], masking_utils.packed_sequence_mask_function(None)):
        return rule, None
    rule, (sequences,) = parts[0], _captured(parts[1])
    # Later releases count from each sequence's start, which changes no distance within it.
    remap = getattr(masking_utils, "remap_positions_for_packed_sequence", None)
    return _captured(rule)[0] if remap and _same_code(rule, remap(None, None)) else rule, sequences


def _as_options(rule: Any, window: int | None, ends_level: bool) -> dict[str, Any] | None:
    """The options of `attention` that mean the same as a mask function, if any do."""
    if rule is masking_utils.bidirectional_mask_function:
        return {}
    if ends_level and rule is masking_utils.causal_mask_function:
        return {"causal": True}
    if ends_level and window and _same_rule(rule, masking_utils.sliding_window_causal_mask_function(window)):
        return {"causal": True, "window": window}
    return None


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    **others: Any,
) -> torch.Tensor | None:
    """Take what transformers' own mask makers do, and return what eager attention's would."""
    sizes = batch_size, q_length, kv_length, q_offset, kv_offset

    def build() -> torch.Tensor:
        return cast(torch.Tensor, masking_utils.eager_mask(*sizes, mask_function, attention_mask, **others))

    # A cache of fixed size has empty slots past the last query. It also forbids the skip in a decode step, whose masks
    # `generate` hands to compiled code.
    if is_tracing() or not isinstance(q_offset, int) or (q_length == 1 and not others.get("allow_is_causal_skip")):
        return build()
    rule, sequences = _unpacked(mask_function) if attention_mask is None else (mask_function, None)
    options = _as_options(rule, others.get("local_size"), q_offset + q_length == kv_offset + kv_length)
    if options is None or not hasattr(torch.Tensor, "_make_wrapper_subclass"):
        return build()
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None and not padding.all():
        options["mask"] = padding[:, None, None, kv_offset : kv_offset + kv_length].bool()
    elif not options and sequences is None and others.get("allow_is_bidirectional_skip"):
        return None
    shape = batch_size, 1, q_length, kv_length
    mask = torch.Tensor._make_wrapper_subclass(LazyMask, shape, dtype=others.get("dtype"), device=others.get("device"))
    mask.options, mask.packing, mask.build = options, None, build
    if sequences is not None:
        lengths = [n for row in sequences.cpu() for n in row.unique_consecutive(return_counts=True)[1].tolist()]
        mask.packing = Packing(sequences, lengths)
    return mask


def mask_with_bias(mask: torch.Tensor | None, bias: torch.Tensor) -> torch.Tensor:
    if mask is None:
        return bias
    return bias.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else bias + mask


def options_of(
    mask: torch.Tensor | None, position_bias: torch.Tensor | None, k_len: int
) -> tuple[dict[str, Any], Packing | None]:
    """The options of `attention` for what a layer passes. As in eager attention, no mask hides nothing."""
    options: dict[str, Any] = {}
    packing = None
    if isinstance(mask, LazyMask):
        if mask.built is None and position_bias is None:
            options, packing, mask = mask.options, mask.packing, mask.options.get("mask")
        else:
            mask = mask.matrix()
    # Options alone fit any number of keys, as they must after eviction has left some layers with fewer.
    if mask is not None and mask.ndim and mask.shape[-1] not in (1, k_len):
        raise ValueError(
            f"attention_mask must cover this layer's {k_len} keys, got {mask.shape[-1]}: "
            "if the layers' caches differ in length, use a dynamic cache and a batch without padding"
        )
    return options | {"mask": mask if position_bias is None else mask_with_bias(mask, position_bias)}, packing
