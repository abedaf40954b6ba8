"""DeepSeek-V3.2's fp8 MLA row: 512 e4m3 values, a float32 scale for each 128 of them, then 64 bf16 rope values."""

LATENT_DIM, GROUP_DIM, ROPE_DIM = 512, 128, 64
GROUPS = LATENT_DIM // GROUP_DIM
SCALES_START = LATENT_DIM
ROPE_START = SCALES_START + 4 * GROUPS
ROW_BYTES = ROPE_START + 2 * ROPE_DIM
