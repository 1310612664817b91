# Builds and tests every available variant, each on a runner of its platform. It uses no secret, so
# forks may run it. docs/channel/workflows.md describes the jobs.
name: Build

on:
  push:
    branches: ["**"]
  pull_request:
  workflow_call:
    outputs:
      platforms:
        description: A matrix of the platforms that were built
        value: ${{ jobs.plan.outputs.platforms }}

permissions:
  contents: read

concurrency:
  group: build-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/free-disk
      - run: scripts/pixi run lint
      - run: scripts/pixi run test

  plan:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    outputs:
      shared: ${{ steps.plan.outputs.shared }}
      variants: ${{ steps.plan.outputs.variants }}
      platforms: ${{ steps.plan.outputs.platforms }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - id: plan
        run: scripts/pixi run plan --github-matrix >>"$GITHUB_OUTPUT"

  shared:
    name: ${{ matrix.id }}
    needs: plan
    runs-on: ${{ matrix.platform == 'linux-aarch64' && 'ubuntu-24.04-arm' || 'ubuntu-latest' }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.shared) }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/free-disk
      - run: scripts/pixi run build-shared --job "$JOB"
        env:
          JOB: ${{ matrix.id }}
      - uses: actions/upload-artifact@v6
        with:
          name: ${{ matrix.artifact }}
          path: output/packages
          if-no-files-found: error
          overwrite: true
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: logs-${{ matrix.artifact }}
          path: output/logs
          overwrite: true

  variant:
    name: ${{ matrix.id }}
    needs: [plan, shared]
    runs-on: ${{ matrix.platform == 'linux-aarch64' && 'ubuntu-24.04-arm' || 'ubuntu-latest' }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.variants) }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/free-disk
      - uses: actions/download-artifact@v7
        with:
          pattern: ${{ matrix.artifacts }}
          merge-multiple: true
          path: output/packages
      - run: scripts/pixi run build-all --only "$VARIANT"
        env:
          VARIANT: ${{ matrix.id }}
      - uses: actions/upload-artifact@v6
        with:
          name: tested-${{ matrix.id }}
          path: |
            output/packages
            output/passed
          if-no-files-found: error
          overwrite: true
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: logs-${{ matrix.id }}
          path: |
            output/logs
            output/report.json
          overwrite: true
