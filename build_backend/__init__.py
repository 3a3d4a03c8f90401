"""The build backend: scikit-build-core, after a decision on whether and how to compile kernels."""
