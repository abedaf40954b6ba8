"""Triton kernels and their tile choices. Imported on first use, so that the package imports without Triton."""
