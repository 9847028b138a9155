name: CPU

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    container: python:3.12-bookworm
    steps:
      - uses: actions/checkout@v6
      - run: bash .ci/run
