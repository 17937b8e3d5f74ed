site_name: fedjax-act
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from another site.
  navigation_depth: 2
extra_css: [site.css]
use_directory_urls: false # The site then works from local files.
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, fedjax_act]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            inherited_members: [__call__, rate] # Those come from private base classes.
            filters: ["!^_", "^__call__$"]
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false # A docstring lists the keywords of **options.
            extensions: [docs/hooks.py:ExampleSections]

nav:
  - Home: index.md
  - Manual:
      - tutorial.md
      - tutorial-hospitals.md
      - command-line.md
      - data.md
      - text.md
      - clients.md
      - method.md
      - algorithms.md
      - personal-models.md
      - clock.md
      - population-normalization.md
      - privacy.md
      - robustness.md
      - sweeps.md
      - reports.md
      - analyses.md
      - weights.md
      - extending.md
      - tasks.md
      - library.md
      - accelerators.md
      - devices.md
  - Results:
      - results/README.md
      - results/activations.md
      - results/normalization.md
      - results/baselines.md
      - results/personal-models.md
      - results/text.md
      - results/clock.md
      - results/privacy-robustness.md
      - benchmarks.md
  - Reference:
      - reference/flags.md
      - reference/api.md
      - reference/data-formats.md
      - reference/training.md
      - reference/clock.md
      - reference/run-folder.md
      - reference/intervals.md
      - changelog.md
  - Development:
      - architecture.md
      - contributing.md
