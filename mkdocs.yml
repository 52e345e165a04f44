# `make docs` builds the manual into build/site.
site_name: Paceline
site_dir: build/site
use_directory_urls: false  # So that the pages also open as files.

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra:
  generator: false
extra_css: [site.css]

hooks: [scripts/manual_hooks.py]
plugins:
  - search:
      separator: '[\s\-.,:()=]+'  # So that `save` finds `job.save()`.
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false  # It reads the source, and so needs neither the wheel nor PyTorch.
            filters: ["!^_", "!^extra_repr$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

# With --strict, each of these fails the build.
validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
not_in_nav: /source/

nav:
  - Get started:
      - index.md
      - choose-a-mode.md
  - How to:
      - how-to/install.md
      - With PyTorch:
          - how-to/replace-ddp.md
          - how-to/trainers.md
          - how-to/slow-worker.md
          - how-to/checkpoint.md
          - how-to/survive-failures.md
          - how-to/gpus.md
          - how-to/embeddings.md
          - how-to/subscribe.md
      - With the paceline command:
          - how-to/own-data.md
          - how-to/stream-data.md
      - On a cluster:
          - how-to/cluster.md
          - how-to/kubernetes.md
          - how-to/rdma.md
          - how-to/slow-network.md
      - Watch a run:
          - how-to/find-the-bottleneck.md
          - how-to/monitor.md
  - Reference:
      - reference/glossary.md
      - reference/errors.md
      - reference/install.md
      - Python and C++:
          - reference/pytorch.md
          - reference/python-api.md
          - reference/habits.md
          - reference/trainers.md
          - reference/distributed.md
          - reference/sparse.md
          - reference/subscribers.md
          - reference/library.md
      - Training:
          - reference/consistency.md
          - reference/slow-links.md
          - reference/compression.md
          - reference/sharding.md
          - reference/recovery.md
      - The paceline command:
          - reference/job-file.md
          - reference/data.md
          - reference/tables.md
          - reference/batches.md
          - reference/workloads.md
      - Clusters and hardware:
          - reference/cluster.md
          - reference/kubernetes.md
          - reference/spark.md
          - reference/gpu.md
          - reference/rdma.md
          - reference/security.md
      - Outputs:
          - reference/report.md
          - reference/metrics.md
          - reference/formats.md
  - Studies:
      - studies/performance.md
      - studies/pytorch.md
      - studies/gpu.md
      - studies/consistency.md
      - studies/quality.md
      - studies/slow-links.md
      - studies/compression.md
      - studies/recovery.md
      - studies/embeddings.md
      - studies/sharding.md
      - studies/tables.md
      - studies/workloads.md
  - Develop:
      - develop/development.md
      - develop/manual.md
      - develop/architecture.md
      - develop/internals.md
