# Installs and tests what a channel offers. docs/channel/workflows.md lists the settings.
name: Verify

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
    inputs:
      pytorch:
        description: A PyTorch minor, as X.Y (empty for all)
        type: string
      channel:
        description: The channel's URL (empty for the repository's)
        type: string
      backend:
        description: The kind of variant
        type: choice
        options: [cpu, cuda, rocm, arm, arm_cuda]

permissions:
  contents: read

jobs:
  verify:
    # A fork has no channel, and so no nightly run.
    if: github.event_name != 'schedule' || vars.CHANNEL
    strategy:
      fail-fast: false
      matrix:
        # A channel may have nothing for Arm, so the nightly run takes that only when told to.
        backend: ${{ fromJSON(inputs.backend && format('["{0}"]', inputs.backend) || format('["cpu", "cuda", "rocm"{0}]', vars.VERIFY_ARM == 'true' && ', "arm", "arm_cuda"' || '')) }}
    runs-on: ${{ vars[format('{0}_RUNNER', matrix.backend)] || startsWith(matrix.backend, 'arm') && 'ubuntu-24.04-arm' || 'ubuntu-latest' }}
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/free-disk
      - run: scripts/pixi run ci-verify
        env:
          CHANNEL: ${{ inputs.channel || vars.CHANNEL }}
          ONLY: ${{ matrix.backend == 'arm' && 'cpu' || matrix.backend == 'arm_cuda' && 'cuda' || matrix.backend }}*-pytorch${{ inputs.pytorch || '*' }}
          REQUIRE_GPU: ${{ matrix.backend != 'cpu' && matrix.backend != 'arm' && vars[format('{0}_RUNNER', matrix.backend)] && '--require-gpu' || '' }}
          RECORD: ${{ !inputs.channel && vars.VERIFY_RECORD == 'true' && '--record' || '' }}
          TORCH_INDEX: ${{ vars.TORCH_INDEX }}
          S3_ENDPOINT_URL: ${{ vars.S3_ENDPOINT_URL }}
          S3_REGION: ${{ vars.S3_REGION }}
          S3_ACCESS_KEY_ID: ${{ secrets.VERIFY_S3_ACCESS_KEY_ID }}
          S3_SECRET_ACCESS_KEY: ${{ secrets.VERIFY_S3_SECRET_ACCESS_KEY }}
          ANACONDA_SERVER_URL: ${{ vars.ANACONDA_SERVER_URL }}
          PREFIX_SERVER_URL: ${{ vars.PREFIX_SERVER_URL }}
          QUETZ_SERVER_URL: ${{ vars.QUETZ_SERVER_URL }}
          ARTIFACTORY_SERVER_URL: ${{ vars.ARTIFACTORY_SERVER_URL }}
          # A channel that is typed in gets no token, even on that server.
          ANACONDA_API_KEY: ${{ !inputs.channel && secrets.VERIFY_TOKEN || '' }}
          PREFIX_API_KEY: ${{ !inputs.channel && secrets.VERIFY_TOKEN || '' }}
          QUETZ_API_KEY: ${{ !inputs.channel && secrets.VERIFY_TOKEN || '' }}
          ARTIFACTORY_TOKEN: ${{ !inputs.channel && secrets.VERIFY_TOKEN || '' }}
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: verify-${{ matrix.backend }}
          path: |
            output/verify
            output/logs
          overwrite: true
