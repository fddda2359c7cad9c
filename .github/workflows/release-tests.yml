name: Release tests
on:
  workflow_call:
  workflow_dispatch:
permissions:
  contents: read
jobs:
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: make release-tests ARGS=--allow-skips
  gaudi:
    # GAUDI_RUNNER is the label of a self-hosted runner that has a Gaudi card.
    if: vars.GAUDI_RUNNER
    runs-on: ${{ vars.GAUDI_RUNNER }}
    timeout-minutes: 480
    env:
      DOCKER_IMAGE: tgi-hpu:under-test
      HF_TOKEN: ${{ secrets.HF_TOKEN }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: make image IMAGE="$DOCKER_IMAGE"
      - run: make release-tests WORKERS=0 ARGS="integration-tests/test_release_table.py -k 'installed and -hpu-'"
