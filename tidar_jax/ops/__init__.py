"""The operations that a model is made of. `xla` defines them, and `cpu` has kernels under the same names."""
