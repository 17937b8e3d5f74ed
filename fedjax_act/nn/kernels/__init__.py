"""Compiled kernels for the CPU: their source, their build, and their place in JAX."""
