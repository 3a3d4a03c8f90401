name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    # A wheel needs the glibc that it was built with, so this is the oldest runner.
    runs-on: ubuntu-22.04
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: abi3, python: "3.12", cuda: "ON" }
          - { name: cp311, python: "3.11", cuda: "ON" }
          - { name: pure, python: "3.12", cuda: "OFF" }
    env:
      JAX_EXT_CUDA: ${{ matrix.cuda }}
      JAX_EXT_ARCHS: all
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Build an sdist, and the wheel from it
        run: |
          python -m pip install build
          python -m build
      - name: Check the wheel outside the checkout
        working-directory: ${{ runner.temp }}
        run: |
          python -m pip install "$GITHUB_WORKSPACE"/dist/*.whl
          python -m jax_ext
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: dist/
