name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        # The linters and Sphinx run only where their versions are pinned.
        include:
          - { name: pinned, python: "3.11", constraints: constraints.txt, targets: docs test }
          - { name: oldest, python: "3.10", constraints: constraints-oldest.txt, targets: pytest }
          - { name: newest, python: "3.13", constraints: "", targets: pytest }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: ${{ matrix.constraints || 'pyproject.toml' }}
      - run: make ${{ matrix.targets }} CONSTRAINTS=${{ matrix.constraints }}
