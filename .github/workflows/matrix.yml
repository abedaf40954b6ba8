name: Full matrix

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  nox:
    name: ${{ matrix.sessions }}
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        # A cell's tag is its torch version. Each takes 5 GB of disk, so each has a job of its own.
        sessions:
          - -t 2.8.0
          - -t 2.9.1
          - -t 2.11.0
          - -t 2.13.0
          - -t 2.14.1
          - -t 2.16.0
          - -s mutants
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: python .ci/bootstrap.py ${{ matrix.sessions }}
