"""The parts of kernel_microbench.py."""
