name: GPU

on:
  workflow_dispatch:
    inputs:
      runner:
        description: Label of a runner with an NVIDIA GPU of 80 GB and compute-sanitizer
        required: true
        default: self-hosted

permissions:
  contents: read

jobs:
  nox:
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0  # a test reads the first release
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: python .ci/bootstrap.py -s gpu sanitizer older_gpu
      - run: python .ci/bootstrap.py -s bench -- --output dist/results
      - uses: actions/upload-artifact@v7
        with:
          name: benchmark-results
          path: dist/results
