site_name: orbitlite
site_description: The training loop for TensorFlow
use_directory_urls: false  # So that the site also opens from disk.

theme:
  name: material
  font: false  # Nothing is fetched from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
  palette: {primary: blue grey, accent: deep orange}

validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - index.md
      - tutorial.md
  - Guides:
      - keras.md
      - keras-callbacks.md
      - orbit.md
      - custom-loops.md
      - controller.md
      - config.md
      - data.md
      - checkpoints.md
      - run-folders.md
      - fine-tuning.md
      - performance.md
      - memory.md
      - same-numbers.md
      - clusters.md
      - meshes.md
      - monitoring.md
      - helpers.md
  - Look up:
      - troubleshooting.md
      - options.md
      - resume.md
      - hardware.md
      - checkpoint-format.md
      - architecture.md
  - Reference:
      - reference/trainer.md
      - reference/controller.md
      - reference/keras.md
      - reference/checkpoint.md
      - reference/data.md
      - reference/distribute.md
      - reference/dtensor.md
      - reference/actions.md
      - reference/reporting.md
      - reference/cli.md
      - reference/keras_utils.md
      - reference/state.md
      - reference/utils.md
