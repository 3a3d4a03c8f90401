site_name: jax_ext
site_description: CUDA kernels for 3D vision in JAX
site_dir: build/manual
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pycon # shows a docstring's doctests as code
  - pymdownx.superfences
  - pymdownx.snippets: { check_paths: true }
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { returns_multiple_items: false }
            docstring_section_style: list
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - Installing: installing.md
  - Radiance fields and splats:
      - photographs.md
      - splats.md
      - rays.md
      - nerf.md
      - fields.md
      - scenes.md
  - Point clouds and detection:
      - sparse.md
      - points.md
      - boxes.md
      - bev.md
  - Other ops:
      - scatter.md
      - pixels.md
  - Reference:
      - reference.md
      - api/rays.md
      - api/fields.md
      - api/splats.md
      - api/scenes.md
      - api/sparse.md
      - api/points.md
      - api/boxes.md
      - api/bev.md
      - api/scatter.md
      - api/pixels.md
      - api/nnx.md
  - performance.md
  - architecture.md
