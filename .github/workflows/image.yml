name: Image
on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [Dockerfile, .dockerignore, deploy/image/**, pyproject.toml]
  workflow_dispatch:
permissions:
  contents: read
jobs:
  version:
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag matches the version in pyproject.toml
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
  tests:
    needs: version
    uses: ./.github/workflows/release-tests.yml
    secrets: inherit
  build:
    needs: tests
    if: ${{ !cancelled() && (github.ref_type != 'tag' || needs.tests.result == 'success') }}
    strategy:
      fail-fast: false
      matrix:
        target: [cpu, gaudi]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
      packages: write
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
      - name: Free disk space for Intel's base image
        if: matrix.target == 'gaudi'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make image
      - run: docker run --rm "tgi-hpu:$TARGET" --help
      - name: Publish
        if: github.ref_type == 'tag'
        env:
          TOKEN: ${{ github.token }}
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$TARGET"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          docker tag "tgi-hpu:$TARGET" "$image"
          docker push "$image"
