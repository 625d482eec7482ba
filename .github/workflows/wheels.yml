name: Wheels
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
permissions:
  contents: read
jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-14]
        package:
          - {name: yolometer, folder: "."}
          - {name: yolometer-lite, folder: lite}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel ${{ matrix.package.folder }} --output-dir wheels
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.package.name }}-${{ matrix.os }}
          path: wheels/*.whl
  release:
    if: startsWith(github.ref, 'refs/tags/')
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft ./*.whl
        env:
          GH_TOKEN: ${{ github.token }}
