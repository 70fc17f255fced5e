site_name: yax_nb
site_description: See inside a JAX model and rewrite it from Jupyter, without touching its source.
site_dir: build/site
use_directory_urls: false  # so that the pages also open from disk

# Adds README.md, CHANGELOG.md, CONTRIBUTING.md, notebooks/ and the page of docstrings.
hooks: [docs/site/hooks.py]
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
  font: false
  palette: {primary: indigo}
  features: [navigation.tabs, navigation.footer, content.code.copy, search.highlight]
extra_css: [site/extra.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/site/doctests.py]
            docstring_style: null
            show_root_toc_entry: false
            show_source: false
            show_bases: false
            separate_signature: true
            line_length: 90

nav:
  - Home: index.md
  - Guide:
      - guide/tour.md
      - guide/concepts.md
      - guide/fine-tune.md
      - guide/export.md
      - guide/memory.md
      - guide/debug.md
      - guide/inside.md
  - Reference:
      - Overview: reference/README.md
      - reference/install.md
      - reference/magics.md
      - reference/api.md
      - reference/docstrings.md
      - reference/queries.md
      - reference/attributes.md
      - reference/edits.md
      - reference/weights.md
      - reference/resize.md
      - reference/groups.md
      - reference/memory.md
      - reference/replay.md
      - reference/saving.md
      - reference/peft.md
      - reference/inside.md
      - reference/viewer.md
      - reference/exports.md
      - reference/frameworks.md
      - reference/models.md
      - reference/limits.md
      - reference/performance.md
      - reference/from-yax.md
  - Notebooks:
      - Overview: notebooks/README.md
      - notebooks/quickstart.md
      - notebooks/gpt2.md
      - notebooks/lora.md
      - notebooks/peft.md
      - notebooks/new_head.md
      - notebooks/nnx.md
      - notebooks/memory.md
      - notebooks/inside.md
      - notebooks/llama_405b.md
      - notebooks/circuits.md
  - Project:
      - CONTRIBUTING.md
      - architecture.md
      - CHANGELOG.md
