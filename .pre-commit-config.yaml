# The tools come from the README's environment, so that they are those of .ci/run.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types_or: [python, jupyter, markdown]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(tvm_fp8|schedules)/
        pass_filenames: false
      - id: layers
        name: layers
        entry: .venv/bin/lint-imports
        language: system
        files: ^(tvm_fp8|schedules)/
        pass_filenames: false
