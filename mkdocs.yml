site_name: raw-embedding-streaming
site_dir: build/site
strict: true
use_directory_urls: false # so that the site can also be read from files
exclude_docs: hooks/

theme:
  name: material
  font: false # web fonts would come from another host
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [style.css]
extra:
  generator: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - docs/hooks/reference.py
  - docs/hooks/repository_files.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_", "!^(extra_repr|follows_moves)$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            preload_modules: [ps_core]
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            docstring_section_style: list

markdown_extensions:
  - def_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

nav:
  - Home: index.md
  - tutorial.md
  - Train:
      - torchrec.md
      - resuming.md
      - frameworks.md
      - restoring.md
      - dynamic-tables.md
      - gpu.md
      - extending.md
  - Serve:
      - serving.md
      - lookups.md
      - cpp.md
      - valkey.md
  - Manage models:
      - cli.md
      - files.md
      - keys.md
      - client.md
  - Operate:
      - operations.md
      - deploying.md
      - security.md
      - monitoring.md
      - backup.md
      - moving.md
      - runbook.md
  - Concepts:
      - architecture.md
      - history.md
      - guarantees.md
      - performance.md
      - glossary.md
  - Reference:
      - reference/trainer_hooks.md
      - reference/serving_hooks.md
      - reference/ps_client.md
      - reference/ps-inspect.md
      - reference/ps-server.md
      - reference/ps-valkey.md
      - reference/metrics.md
      - formats.md
      - changelog.md
      - contributing.md
