"""The hash encoding."""
