# Builds the wheels and keeps them as artifacts of the run. It publishes nothing.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    # PyTorch's own wheels are for this C library.
    container: quay.io/pypa/manylinux_2_28_x86_64
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        python: [cp311, cp312, cp313]
    env:
      PYTHON: /opt/python/${{ matrix.python }}-${{ matrix.python }}/bin/python
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v4
      - run: make wheel
      - name: Run the demo from the wheel
        run: |
          "$PYTHON" -m venv /tmp/clean
          /tmp/clean/bin/pip install dist/*.whl
          /tmp/clean/bin/python -m wholebatch.demo --steps 2
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error
