# Runs each week the tests that take too long for every push. It uses no secret.
name: Slow tests

on:
  schedule:
    - cron: "41 2 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  slow:
    runs-on: ubuntu-latest
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          # The tests of updating build the first release.
          fetch-depth: 0
      - uses: ./.github/actions/free-disk
      - run: scripts/pixi run test-slow

  clients:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/free-disk
      - run: scripts/pixi run ci-clients
