"""Marching, the hash encoding, proposal sampling and a whole Instant-NGP step."""
