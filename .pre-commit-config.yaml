# The same checks as CI, with the versions that pyproject.toml pins.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, clang-format and mypy
        entry: scripts/lint
        language: script
        pass_filenames: false
        files: \.(py|cu|cuh|cc|h|toml)$
