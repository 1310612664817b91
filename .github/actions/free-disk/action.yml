name: Free disk space
description: >-
  GitHub promises a runner 14 GB, and a job with a CUDA PyTorch needs more. This removes toolchains
  that come with the runner's image and that no job uses.
runs:
  using: composite
  steps:
    # GitHub discards its runner after the job. A runner of your own is left alone.
    - if: runner.environment == 'github-hosted'
      shell: bash
      run: |
        sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift
        df -h .
