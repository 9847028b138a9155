name: Newest releases

on:
  schedule:
    - cron: "41 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    container: python:3.12-bookworm
    steps:
      - uses: actions/checkout@v6
      - run: make newest
      - name: Job summary
        if: always()
        run: cat samebits-out/newest/reports/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: samebits-newest
          path: samebits-out/newest/reports
