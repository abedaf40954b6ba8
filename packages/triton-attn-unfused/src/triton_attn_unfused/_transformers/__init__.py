"""The parts of `triton_attn_unfused.transformers`."""
