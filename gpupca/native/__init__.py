"""The C extension: the instruction sets, and the choice among them. Features own its kernels."""
