# The tools are those of .venv, so that a commit is held to the same versions as `make lint`.
repos:
  - repo: local
    hooks:
      - id: format
        name: sort imports and format
        entry: ./format.sh
        language: system
        types: [python]
        pass_filenames: false
      - id: ruff
        name: ruff
        entry: .venv/bin/ruff check --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(tilegym|modeling|examples)/.*\.py$
        pass_filenames: false
      - id: imports
        name: the import rules
        entry: .venv/bin/lint-imports
        language: system
        files: ^(tilegym/.*\.py|pyproject\.toml)$
        pass_filenames: false
