import jax
import pytest

from jax_ext.fields import _hash


@pytest.fixture
def sorting(monkeypatch):
    """`sorting(True)` makes `hash_encode` sort even a few points, as it does a large number."""

    def choose(wanted):
        if wanted:
            monkeypatch.setattr(_hash, "_FEWEST_TO_SORT", 1)
            jax.clear_caches()

    return choose
