# docs/testing.md says which settings of the repository a release needs.
name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # .ci/run expects root on Debian, and the tests make namespaces and cgroups.
    container:
      image: rust:1.95-bookworm
      options: --privileged --cgroupns host --init
      volumes: [/var/lib/docker]
    env:
      DOCKER_HOST: unix:///run/engine.sock
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install what .ci/run expects
        run: |
          apt-get update -qq
          apt-get install -qq --no-install-recommends docker.io python3-pip
          rustup component add clippy rustfmt
          git config --system --add safe.directory "$PWD"
      - name: Run the checks
        run: |
          dockerd --host "$DOCKER_HOST" --bridge none --iptables=false --log-level warn &
          timeout 60 sh -c 'until docker info >/dev/null 2>&1; do sleep 1; done'
          .ci/run

  audit:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: make audit

  publish:
    if: github.ref_type == 'tag'
    needs: [test, audit]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: write
    env:
      REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
      REGISTRY_USER: ${{ vars.REGISTRY_USER }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Check the settings and the tag
        run: |
          : "${REPOSITORY:?set the variable IMAGE_REPOSITORY to HOST/NAME}" "${REGISTRY_USER:?set this variable}"
          grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml || { echo "Cargo.toml has another version than the tag"; exit 1; }
      - name: Install the cross compiler
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq --no-install-recommends gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user-static
          rustup target add aarch64-unknown-linux-gnu
      - run: make release
      - name: Publish the images
        env:
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN }}
        run: |
          docker login --username "$REGISTRY_USER" --password-stdin "${REPOSITORY%%/*}" <<<"$REGISTRY_TOKEN"
          make push
      - name: Publish the archives, the packages and their checksums
        env:
          GH_TOKEN: ${{ github.token }}
          CHANGELOG: ${{ github.server_url }}/${{ github.repository }}/blob/${{ github.ref_name }}/CHANGELOG.md
        run: gh release create "$GITHUB_REF_NAME" target/dist/* --verify-tag --notes "Read [the changelog]($CHANGELOG) before you upgrade."
