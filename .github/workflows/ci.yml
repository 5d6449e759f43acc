name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      # PyPI's torch is a CUDA build of several GB. The CPU build satisfies the same pin, so `make setup` keeps it.
      - name: Install the CPU build of torch
        run: |
          python -m venv .venv
          .venv/bin/pip install --no-deps --index-url https://download.pytorch.org/whl/cpu "$(grep '^torch==' constraints.txt)"
      - run: .ci/run
