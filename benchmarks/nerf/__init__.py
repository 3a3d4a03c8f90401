"""The NeRF example: its training step, its frames, and its time to a good picture."""
