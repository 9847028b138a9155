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
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      # A system Python refuses pip, so samebits goes into an environment that sees the runner's packages.
      - name: Install
        run: |
          python3 -m venv --clear "$RUNNER_TEMP/env"
          site=$("$RUNNER_TEMP/env/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
          python3 -c 'import sys; print(*filter(None, sys.path), sep="\n")' > "$site/runner.pth"
          "$RUNNER_TEMP/env/bin/python" -m pip install ".[xdist]" hypothesis ninja pyelftools
          echo "$RUNNER_TEMP/env/bin" >> "$GITHUB_PATH"
      - name: make nightly
        env:
          GIVEN_SEED: ${{ inputs.seed }}
        run: make nightly SEED="${GIVEN_SEED:-$(date -u +%Y%m%d)}" PREPARE=--download
      - name: Job summary
        if: always()
        run: find samebits-out/nightly -name summary.md -exec cat {} + >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: samebits-${{ matrix.gpu }}
          path: samebits-out/nightly
