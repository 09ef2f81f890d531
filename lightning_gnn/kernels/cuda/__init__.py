"""Triton twins of the CPU kernels. Triton may be absent: `kernels.selftest` finds out."""
