"""GPU kernels. They know arrays, not models, and are imported only where Triton runs."""
