# Convert a model, quantize it, refuse a result that strays too far, and publish it with a manifest.
# Copy this file to .github/workflows/ and set the values under `env`.
name: Quantize

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  # What pip installs: here a checkout of gguftool in your repository. A git+https:// address works too.
  GGUFTOOL: ./gguftool
  MODEL: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  POLICY: q4_k_m
  # The relative RMS error that no tensor may pass. With these settings the worst is 0.073.
  MAX_ERROR: "0.12"
  GGUFTOOL_CACHE_DIR: ${{ github.workspace }}/.gguftool-cache

jobs:
  quantize:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true

      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Install
        run: pip install "$GGUFTOOL"

      # Kernels are compiled on first use, for each CPU model. A key that is new on every run saves what this one adds.
      - name: Cache the kernels
        uses: actions/cache@v4
        with:
          path: ${{ env.GGUFTOOL_CACHE_DIR }}
          key: gguftool-${{ runner.os }}-${{ runner.arch }}-${{ github.run_id }}
          restore-keys: gguftool-${{ runner.os }}-${{ runner.arch }}-

      - name: Convert
        run: gguftool convert "$MODEL" -o original.gguf
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }} # only for a gated or private model

      - name: Quantize
        run: gguftool requant original.gguf --policy "$POLICY" -o dist/model.gguf

      - name: Gate on the error
        run: gguftool diff original.gguf dist/model.gguf --max-error "$MAX_ERROR"

      - name: Check the file
        run: gguftool inspect dist/model.gguf --check --runtime llama.cpp

      - name: Write the manifest
        working-directory: dist
        run: gguftool hash model.gguf --sha256 > model.manifest

      - uses: actions/upload-artifact@v4
        with:
          name: model-${{ env.POLICY }}
          path: dist/
          compression-level: 0
