"""Times jax_ext beside its peers. Run `python -m benchmarks --help`."""
