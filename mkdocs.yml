site_name: spma_jax
site_description: Continual learning in JAX and Flax
use_directory_urls: false
strict: true
hooks: [scripts/docs_hooks.py]
extra_css: [style.css]
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
not_in_nav: |
  /full_size.md
  /gpu.md
  /examples/own_method.md

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            extensions: [scripts/docs_comments.py]
            filters: ["!^_", "!^(architecture|build|init|Settings|settings)$"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_toc_entry: false
            show_source: false

nav:
  - index.md
  - Tutorials:
      - Learning from arrays: arrays.md
      - A first experiment: first_experiment.md
      - A model from your photos: tutorial.md
      - A classifier of texts: texts.md
      - After training, in Python: examples/after_training.md
      - Fine-tune your own model: examples/finetune_nnx.md
      - Add classes to your own model: examples/new_classes_nnx.md
      - Fine-tune a sharded transformer: examples/finetune_transformer.md
  - How-to:
      - Install, run and resume: running.md
      - Bring your data: data.md
      - Use a pretrained backbone: pretrained.md
      - Export, predict and update: models.md
      - Merge, forget and correct: heads.md
      - Use the losses: losses.md
      - Write your own method: own_method.md
      - Choose settings: sweeps.md
      - Make reports: reports.md
      - Use many devices: scale.md
      - A Slurm batch file: examples/train.md
      - Develop the library: development.md
  - Explanation:
      - SPMA: spma.md
      - GATF and AdaGauss: gatf.md
      - The baselines: methods.md
      - Architecture: architecture.md
      - Results: results.md
      - Performance: performance.md
  - Reference:
      - API: api.md
      - Config: config.md
      - Glossary: glossary.md
      - Citing: citing.md
