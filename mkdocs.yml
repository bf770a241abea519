site_name: graphbuilder
strict: true
use_directory_urls: false
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: code/
hooks: [docs/hooks.py]
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: null
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Using it:
      - Command line and Python: cli.md
      - Models: models.md
      - GGUF files: gguf.md
      - Other tasks: tasks.md
      - Pictures: pictures.md
      - Quantization: quantization.md
      - Parallelism: parallelism.md
      - Any ONNX file: onnx.md
      - Verifying: verify.md
  - Your own attention:
      - Ops: dsl.md
      - Layers and models: layers.md
      - Specs: specs.md
  - Deploying:
      - Packed folders: deploying.md
      - Other runtimes: runtimes.md
      - Serving: serving.md
      - GPUs: gpu.md
      - CPU kernels: kernels.md
  - Reference:
      - API: api.md
      - Build folder: format.md
      - Performance: performance.md
      - Glossary: glossary.md
      - Changelog: CHANGELOG.md
  - Developing:
      - Architecture: architecture.md
      - Contributing: CONTRIBUTING.md
