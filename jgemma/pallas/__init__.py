"""Kernels for TPUs. They know arrays, not models."""
