name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    name: ${{ matrix.sessions }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        # The same sessions as .ci/run, side by side.
        sessions:
          - -s lint types check_generated docs build workflows
          - -s tests
          - -t oldest -- -m core
          - -t newest -- -m core --quick
          - -s git_install pipeline
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0  # git_install clones this checkout, and a test reads the first release
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3  # with which the workflows session installs actionlint
        if: contains(matrix.sessions, 'workflows')
        with:
          init-shell: none
      - run: python .ci/bootstrap.py ${{ matrix.sessions }}
