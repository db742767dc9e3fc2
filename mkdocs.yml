site_name: tilegym
site_dir: build/site
strict: true
use_directory_urls: false  # so that it can be read from disk
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # which would come from another host
  features: [content.code.copy, navigation.footer]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # a git host's anchors

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # it reads the source, and so needs no torch
            extensions: [docs/site_hooks.py:Examples]
            docstring_style: google
            docstring_section_style: list
            # One entry may describe several arguments, and the signature has the types.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false, returns_multiple_items: false, returns_named_value: false}
            members: false
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start: index.md
  - Generate:
      - models.md
      - generation.md
      - quantization.md
      - model-types.md
  - Serve:
      - serving.md
      - run.md
  - Fine-tune:
      - training.md
      - trl.md
  - Call the ops:
      - ops.md
      - functional.md
      - backends.md
      - support.md
      - migration.md
  - Benchmark:
      - benchmarks.md
      - tuning.md
  - Extend:
      - CONTRIBUTING.md
      - tutorial.md
      - adding-a-kernel.md
      - adding-a-model.md
      - architecture.md
      - cuda.md
      - tilecpp.md
  - API reference:
      - api/models.md
      - Ops:
          - ops/activation.md
          - ops/attention.md
          - ops/attention_step.md
          - ops/causal_conv.md
          - ops/delta_rule.md
          - ops/dropout.md
          - ops/fp8_gemm.md
          - ops/gemm.md
          - ops/grouped_gemm.md
          - ops/layer_norm.md
          - ops/lora.md
          - ops/loss.md
          - ops/mamba2.md
          - ops/mhc.md
          - ops/mla.md
          - ops/moe.md
          - ops/moe_blocks.md
          - ops/moe_step.md
          - ops/paged.md
          - ops/quantize.md
          - ops/quantized.md
          - ops/rms_norm.md
          - ops/rope.md
          - ops/router.md
          - ops/sampling.md
          - ops/softmax.md
          - ops/splitk_reduce.md
          - ops/transpose.md
      - api/nn.md
      - api/backends.md
      - api/testing.md
      - NVIDIA's spellings: ops/compat.md
  - glossary.md
  - CHANGELOG.md
  - SECURITY.md
