# The manual as a site. `nox -s docs` builds it.
site_name: Triton micro-packages
docs_dir: !ENV PAGES
site_dir: ../dist/docs
use_directory_urls: false # so that the site also works when opened from disk

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../packages/*/src]
          options:
            heading_level: 2
            members_order: alphabetical
            separate_signature: true
            line_length: 90
            show_root_heading: true
            show_source: false

nav:
  - Overview: README.md
  - Packages:
      - kv-copy: packages/kv-copy/README.md
      - nsa-index-cache: packages/nsa-index-cache/README.md
      - sparse-pagetable: packages/sparse-pagetable/README.md
      - triton-attn-unfused: packages/triton-attn-unfused/README.md
      - conv1d-varlen-states: packages/conv1d-varlen-states/README.md
  - Guides:
      - docs/drop-ins.md
      - docs/models.md
      - docs/warm-up.md
      - docs/scaling-out.md
      - docs/transformers.md
      - docs/engine.md
      - docs/pipeline.md
  - Reference:
      - docs/rules.md
      - docs/layouts.md
      - docs/attention.md
      - docs/glossary.md
      - docs/benchmarks.md
      - docs/support.md
  - API:
      - docs/api/kv-copy.md
      - docs/api/nsa-index-cache.md
      - docs/api/sparse-pagetable.md
      - docs/api/triton-attn-unfused.md
      - docs/api/conv1d-varlen-states.md
  - Changes:
      - kv-copy: packages/kv-copy/CHANGELOG.md
      - nsa-index-cache: packages/nsa-index-cache/CHANGELOG.md
      - sparse-pagetable: packages/sparse-pagetable/CHANGELOG.md
      - triton-attn-unfused: packages/triton-attn-unfused/CHANGELOG.md
      - conv1d-varlen-states: packages/conv1d-varlen-states/CHANGELOG.md
  - CONTRIBUTING.md
