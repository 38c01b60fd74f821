name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      CLOCHE_KERNEL_SOURCE: download
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          # The installs from git clone this checkout, which must not be shallow.
          fetch-depth: 0
      - name: Check that the tag names this version
        if: github.ref_type == 'tag'
        run: test "$GITHUB_REF_NAME" = "v$(cargo pkgid --package cloche-cli | sed 's/.*[@#]//')"
      - name: Allow user namespaces, which the jail and the tests need
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: make dist
      - run: make test-installs
      - name: Add the kernel's source, as its licence asks
        run: |
          cp ~/.cache/cloche/kernel/linux-*.tar.xz dist
          cd dist && sha256sum linux-*.tar.xz >>SHA256SUMS
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
          if-no-files-found: error

  # Apart from the build, so that no dependency's code runs with the right to write.
  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - run: sha256sum --check SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes ./*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
