# Builds a tag, and publishes it if every job passed. docs/channel/workflows.md lists the settings.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    uses: ./.github/workflows/build.yml

  wheels:
    needs: build
    runs-on: ${{ matrix.platform == 'linux-aarch64' && 'ubuntu-24.04-arm' || 'ubuntu-latest' }}
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.build.outputs.platforms) }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/free-disk
      - uses: actions/download-artifact@v7
        with:
          pattern: shared-*
          merge-multiple: true
          path: output/packages
      - run: scripts/pixi run ci-wheels
        env:
          TORCH_INDEX: ${{ vars.TORCH_INDEX }}
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-${{ matrix.platform }}
          path: output/wheels
          if-no-files-found: error
          overwrite: true
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: logs-wheels-${{ matrix.platform }}
          path: |
            output/logs
            output/wheels.json
          overwrite: true

  publish:
    needs: [build, wheels]
    runs-on: ubuntu-latest
    timeout-minutes: 60
    environment: release
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v7
        with:
          pattern: tested-*
          merge-multiple: true
          path: output
      - uses: actions/download-artifact@v7
        with:
          pattern: wheels-*
          merge-multiple: true
          path: output/wheels
      - run: scripts/pixi run ci-upload
        env:
          CHANNEL: ${{ vars.CHANNEL }}
          S3_ENDPOINT_URL: ${{ vars.S3_ENDPOINT_URL }}
          S3_REGION: ${{ vars.S3_REGION }}
          S3_ACCESS_KEY_ID: ${{ secrets.S3_ACCESS_KEY_ID }}
          S3_SECRET_ACCESS_KEY: ${{ secrets.S3_SECRET_ACCESS_KEY }}
          ANACONDA_SERVER_URL: ${{ vars.ANACONDA_SERVER_URL }}
          PREFIX_SERVER_URL: ${{ vars.PREFIX_SERVER_URL }}
          QUETZ_SERVER_URL: ${{ vars.QUETZ_SERVER_URL }}
          ARTIFACTORY_SERVER_URL: ${{ vars.ARTIFACTORY_SERVER_URL }}
          ANACONDA_API_KEY: ${{ secrets.ANACONDA_API_KEY }}
          PREFIX_API_KEY: ${{ secrets.PREFIX_API_KEY }}
          QUETZ_API_KEY: ${{ secrets.QUETZ_API_KEY }}
          ARTIFACTORY_TOKEN: ${{ secrets.ARTIFACTORY_TOKEN }}

  attach:
    needs: publish
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v7
        with:
          pattern: wheels-*
          merge-multiple: true
          path: output/wheels
      - run: scripts/pixi run ci-attach
        env:
          TAG: ${{ github.ref_name }}
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
