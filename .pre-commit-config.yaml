# The quick checks. Turn them on with `.venv/bin/pre-commit install`.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: .venv/bin/ruff check --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: format
        name: format
        entry: .venv/bin/ruff format --check --force-exclude
        language: system
        types_or: [python, jupyter]
        exclude: ^entrenar/
      - id: export
        name: the package equals a fresh export
        entry: .venv/bin/nbdev-export
        language: system
        files: ^(nbs|entrenar)/
        pass_filenames: false
      - id: gates
        name: complexity, maintainability and import layers
        entry: .venv/bin/python tools/gates.py
        language: system
        files: ^(entrenar/|settings\.ini|pyproject\.toml)
        pass_filenames: false
