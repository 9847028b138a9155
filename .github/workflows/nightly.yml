name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      seed:
        description: "The seed of an earlier run. By default, today's date."
        required: false

permissions:
  contents: read

jobs:
  nightly:
    strategy:
      fail-fast: false
      matrix:
        gpu: [hopper, blackwell]
    # The runner's own Python holds torch and the quantizer libraries.
    runs-on: [self-hosted, "${{ matrix.gpu }}"]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m pip install .
      - name: make nightly
        env:
          GIVEN_SEED: ${{ inputs.seed }}
        run: make nightly SEED="${GIVEN_SEED:-$(date -u +%Y%m%d)}" SAMEBITS="python3 -m samebits"
      - name: Job summary
        if: always()
        run: cat samebits-out/nightly/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: samebits-${{ matrix.gpu }}
          path: samebits-out/nightly
