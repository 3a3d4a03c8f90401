"""What every family shares: how a kernel becomes a JAX op, and the checks on its arguments."""
