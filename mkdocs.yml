site_name: gpupca
theme: readthedocs
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: { warnings: false }
            filters: ["!^_"]
            inherited_members: true
            show_root_heading: true
            show_source: false
            show_bases: false
nav:
  - index.md
  - install.md
  - Tutorials:
      - tutorials/serve.md
      - tutorials/train.md
      - tutorials/benchmark.md
      - tutorials/everyday.md
  - Reference:
      - cli.md
      - api.md
      - reference.md
      - migrating.md
      - compression.md
      - pytorch.md
      - scaling.md
      - formats.md
  - How it works:
      - method.md
      - precision.md
      - cpu.md
      - cuda.md
      - benchmarks.md
      - architecture.md
