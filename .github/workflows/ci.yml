# Not yet run: this has only been checked with actionlint.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    # GitHub's x86-64 Linux runners have /dev/kvm, so Firecracker runs natively here.
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4

      - uses: mamba-org/setup-micromamba@v2

      - name: Put micromamba on root's PATH
        run: sudo ln -s "$(command -v micromamba)" /usr/local/bin/

      - name: Allow user namespaces, and KVM for ordinary users
        run: |
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          sudo chmod 666 /dev/kvm
          sudo git config --system --add safe.directory '*'

      - name: Lint and test
        run: sudo .ci/run

      - name: Benchmark
        run: |
          sudo .venv/bin/agentenv setup
          sudo make bench | tee bench.log
          sed -n '/^## /,$p' bench.log >>"$GITHUB_STEP_SUMMARY"
        shell: bash

      - uses: actions/upload-artifact@v4
        with:
          name: benchmarks
          path: .benchmarks
          include-hidden-files: true
