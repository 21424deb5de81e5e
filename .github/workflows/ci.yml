name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
          cache: pip
      - run: bash .ci/run

  # The whole suite needs Linux for its signals, its links and its file names that are not Unicode.
  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
          cache: pip
      - name: Run the demo without any extra
        run: python scripts/run.py anyshift demo --device cpu
      - name: Run the portable tests
        run: >-
          python scripts/run.py pytest -n 2
          tests/adapters tests/cli tests/encoders tests/heads tests/model tests/stored tests/transforms
          tests/data/test_hub.py
        env:
          PYTHONUTF8: "1" # the tests read text in the default encoding
