# All checks are in .ci/run, so that they run the same way on a laptop.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      CCACHE_DIR: ${{ github.workspace }}/build/ccache
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install --yes ccache
      - name: Restore compiled objects, and the files that clang-tidy has passed
        uses: actions/cache@v4
        with:
          path: |
            build/ccache
            build/dev/tidy
          key: build-${{ github.sha }}
          restore-keys: build-
      - run: .ci/run
