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
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python .ci/bootstrap.py -s gpu sanitizer
      - run: python .ci/bootstrap.py -s bench -- --output dist/results
      - uses: actions/upload-artifact@v4
        with:
          name: benchmark-results
          path: dist/results
