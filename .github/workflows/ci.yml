name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    # .ci/run installs Chromium and Node with apt, as root on Debian.
    container: python:3.12-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Add Python 3.11, which is Debian's own
        run: apt-get update -qq && apt-get install -qq -y python3.11-venv
      - name: Let git read the checkout, which belongs to another user
        run: git config --global --add safe.directory '*'
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: site
          path: build/site
