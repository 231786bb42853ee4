# The manual as a site. scripts/site builds it.
site_name: bagjit
site_dir: build/site
use_directory_urls: false # so that the pages also open from the disk
hooks: [scripts/site_hooks.py]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [site.css]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 4}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python, ort]
          options:
            allow_inspection: false # it reads the source, and needs neither a build nor PyTorch
            docstring_section_style: list
            filters: ["!^_", "!^(profile_hook_step|id_seed)$"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Start: index.md
  - install.md
  - Guides to training:
      [pytorch.md, fused-optimizers.md, torchrec.md, dynamic-tables.md, sharding.md, capture.md]
  - Guides to serving:
      [quantized-models.md, ranking.md, exporting.md, operating.md, memory-limit.md, onnx.md, aotinductor.md]
  - Reference:
      [python.md, api.md, c-api.md, from-fbgemm.md, serving.md, training.md, raw-ids.md, model-files.md,
       quantization.md, numerics.md, cli.md, changelog.md]
  - Performance: [performance.md, performance-training.md, performance-pytorch.md]
  - Contributing: [architecture.md, testing.md, benchmarks.md]
