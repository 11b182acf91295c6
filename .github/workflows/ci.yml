name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # the peers need no CUDA build of torch
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface
          key: models-${{ hashFiles('tests/**/*.py') }}
          restore-keys: models-
      - run: .ci/run
      - uses: actions/upload-pages-artifact@v4
        with:
          path: _docs

  publish:
    if: github.event_name == 'push'
    needs: test
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v5
