name: Weekly rebase
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  transformers:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: make rebase TRANSFORMERS=latest ACCEPT=1
      - name: Upload the refreshed records
        uses: actions/upload-artifact@v4
        with:
          name: records
          path: patches/tgi_patches/records.json
  tgi:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/setup
      - run: git clone --depth 1 https://github.com/huggingface/text-generation-inference "$RUNNER_TEMP/tgi"
      - run: make rebase TGI="$RUNNER_TEMP/tgi"
