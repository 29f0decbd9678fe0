name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-22.04 # later images forbid the user namespaces that the shell's sandbox needs
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
      - run: python scripts/test.py

  package:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
      - name: Security linter
        run: uvx ruff check src # with the rules of Bandit, as pyproject.toml selects them
      - name: Dependency audit
        run: |
          uv pip compile --quiet --all-extras --output-file "$RUNNER_TEMP/all.txt" pyproject.toml
          uvx pip-audit --disable-pip --no-deps --requirement "$RUNNER_TEMP/all.txt"
      - name: The manual builds
        run: uv run --group docs scripts/manual.py
      - name: It installs and works outside the checkout
        run: python3 scripts/installs.py
      - name: The README's links work on PyPI
        run: |
          at="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          sed -E -i -e "s|]\(([^):#]+\.png)\)|]($at/raw/$GITHUB_SHA/\1)|g" \
            -e "s|]\(([^):#][^):]*)\)|]($at/blob/$GITHUB_SHA/\1)|g" README.md
      - run: uv build
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/

  publish:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: [test, package]
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist/
      - uses: pypa/gh-action-pypi-publish@release/v1
