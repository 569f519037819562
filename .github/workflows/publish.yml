name: Publish to the Comfy Registry

on:
  push:
    tags: ["v*.*.*"]

permissions:
  contents: read

jobs:
  publish:
    # The checks fail unless the runner has a ComfyUI: see docs/publishing.md.
    runs-on: ${{ vars.RELEASE_RUNNER || 'ubuntu-latest' }}
    env:
      COMFYUI_PATH: ${{ vars.COMFYUI_PATH }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # A published version can never be changed, so everything is checked first.
      - run: python .ci/check_release.py "$GITHUB_REF_NAME"
      - run: bash .ci/run --release
      - run: bash .ci/windows
      - uses: Comfy-Org/publish-node-action@v1
        with:
          personal_access_token: ${{ secrets.REGISTRY_ACCESS_TOKEN }}
