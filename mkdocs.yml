site_name: Oarlock
site_description: Train and serve models with large embedding tables on JAX.
site_dir: build/site
strict: true
# Links then also work when the site is opened from a disk.
use_directory_urls: false
exclude_docs: _site/*.py
hooks: [docs/_site/changelog.py]
watch: [CHANGELOG.md, src/oarlock]
extra_css: [_site/style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# The site asks no other host for anything: it has no web fonts, and no `repo_url`.
theme:
  name: material
  font: false
  icon:
    logo: material/rowing
  features:
    - content.code.copy
    - navigation.footer
    - navigation.indexes
    - navigation.sections
    - navigation.tabs
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey

markdown_extensions:
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true
      # Headings get the same anchors as on GitHub.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/_site/docstrings.py]
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/clicks.md
      - tutorials/recommendations.md
      - tutorials/your-model.md
  - Guides:
      - Train on your data:
          - guides/training.md
          - guides/data.md
          - guides/models.md
          - guides/retraining.md
          - guides/recommending.md
          - guides/report.md
      - Serve a model:
          - guides/exports.md
          - guides/server.md
      - Build your own model:
          - guides/tables.md
          - guides/keys.md
          - guides/optimizers.md
          - guides/trainer.md
          - guides/reader.md
          - guides/checkpoints.md
      - Scale up:
          - guides/sharding.md
          - guides/processes.md
          - guides/replicas.md
          - guides/gpu.md
          - guides/planner.md
      - Debug and test:
          - guides/tracer.md
          - guides/profiler.md
          - guides/testing.md
  - Reference:
      - reference/command.md
      - reference/glossary.md
      - Python API:
          - reference/api/index.md
          - reference/api/models.md
          - reference/api/tables.md
          - reference/api/optim.md
          - reference/api/training.md
          - reference/api/data.md
          - reference/api/serving.md
          - reference/api/parallel.md
          - reference/api/tracer.md
          - reference/api/profiler.md
          - reference/api/cost.md
          - reference/api/testing.md
      - For TensorFlow users:
          - reference/tensorflow.md
          - reference/capabilities.md
  - Project:
      - benchmarks.md
      - architecture.md
      - contributing.md
      - changelog.md
