name: Set up
description: Sets up Python, the index of torch's CPU builds, and a cache of the models that the tests use
inputs:
  python-version:
    description: The Python version to test with
    default: "3.12"
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: ${{ inputs.python-version }}
    # pip prefers the +cpu build of a version, which saves several GB.
    - run: echo "PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu" >> "$GITHUB_ENV"
      shell: bash
    - uses: actions/cache@v4
      with:
        path: ~/.cache/huggingface/hub
        key: models-${{ hashFiles('testing/references.py') }}
