site_name: pe_wrap
site_description: Calibrated predictions, uncertainty and novelty for trained PyTorch models.
strict: true
validation:
  anchors: warn
  omitted_files: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [tables, pymdownx.superfences, pymdownx.highlight]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            members_order: source
            filters: ["!^_"]
nav:
  - Tutorial:
      - Getting started: index.md
      - Reading the results: uncertainty.md
  - How to:
      - Evaluate and plot: evaluation.md
      - Wrap folds, groups and time: related-rows.md
      - Get intervals and quantiles: regression.md
      - Abstain, or set a threshold: decisions.md
      - Watch for drift: drift.md
      - Adapt to a shift: adapting.md
      - Wrap text, speech and downloaded models: recipes.md
      - Build an ensemble: training.md
      - Serve and export: production.md
      - Use devices and processes: scale.md
  - Method:
      - How it works: method.md
      - Limits: limits.md
      - Benchmarks: benchmarks.md
  - Reference:
      - API: api.md
      - Models: models.md
      - Data and tasks: data.md
      - Coming from laplace-torch: laplace-torch.md
      - File format: file-format.md
      - Architecture: architecture.md
