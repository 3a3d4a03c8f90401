"""Small programs that train or render with the library. Each runs with `python -m`."""
