name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      cudnn:
        description: cuDNN version for the GPU job, such as 9.19.0.56 (empty for the one that PyTorch brings)
        default: ""

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: .ci/run

  python-versions:
    # The oldest and the newest supported Python. `make test` needs onnxruntime, which has no build for 3.15.
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.12", target: test }
          - { python: "3.15", target: lessons }
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.target }} PYTHON=python

  gpu:
    # A fork's code never runs on our own machine. docs/gpu-runner.md says how to set one up.
    if: >-
      vars.GPU_RUNNER == 'true' &&
      (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    env:
      CONVLAB_REQUIRE_GPU: "1"
      CUDNN_VERSION: ${{ inputs.cudnn }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Set up
        run: |
          echo "CONVLAB_CACHE=$RUNNER_TEMP/convlab" >> "$GITHUB_ENV"
          make .venv/.convlab-test
      - name: Install the cuDNN that was asked for
        if: inputs.cudnn != ''
        # The wheel for PyTorch's own CUDA, in place of PyTorch's copy: one process can hold only one cuDNN.
        run: |
          cuda=$(.venv/bin/python -c 'import torch; print(torch.version.cuda.split(".")[0])')
          .venv/bin/python -m pip install --no-deps "nvidia-cudnn-cu$cuda==$CUDNN_VERSION"
      - name: Print the cuDNN that is loaded
        run: .venv/bin/python -m convlab doctor
      - run: make test
