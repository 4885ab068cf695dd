"""A 3x3 convolution on FP8 tensor cores."""
