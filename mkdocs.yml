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
  - Getting started: index.md
  - Reading the results: uncertainty.md
  - How to:
      - Decisions: decisions.md
      - Adapt to new rows: adapting.md
      - Folds, groups and time: related-rows.md
      - Evaluate and plot: evaluation.md
      - Production: production.md
      - Models: models.md
      - Data and tasks: data.md
      - Recipes for today's models: recipes.md
      - Grow and reweight an ensemble: training.md
      - Devices and processes: scale.md
      - Come from laplace-torch: laplace-torch.md
  - Reference:
      - Method: method.md
      - Limits: limits.md
      - Benchmarks: benchmarks.md
      - The paper's experiments: paper.md
      - File format: file-format.md
      - API: api.md
      - Architecture: architecture.md
