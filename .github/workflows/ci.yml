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
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        # The same sessions as .ci/run, side by side.
        sessions:
          - -s lint types check_generated build workflows
          - -s tests
          - -t oldest -- -m core
          - -t newest -- -m core --quick
          - -s git_install pipeline
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # git_install clones this checkout
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python .ci/bootstrap.py ${{ matrix.sessions }}
