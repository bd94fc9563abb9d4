# These use the versions in .venv, so that a commit is checked as `make lint` checks it.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: import-rules
        name: import rules
        entry: .venv/bin/lint-imports
        language: system
        types: [python]
        pass_filenames: false
