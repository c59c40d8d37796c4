# Built from the repository's root, so that the lessons in notebooks/ are pages too: see `make book`.
title: DDP and the in-place error
author: the ddpviz project
copyright: ""
only_build_toc_files: true
exclude_patterns: [".*", "**/.*", "book/_build", "dist", "src", "tests", "benchmarks", "**.ipynb"]

execute:
  execute_notebooks: cache  # `pytest --for-book` fills it; a page that is not in it is run
  allow_errors: false
  timeout: 1800  # one cell compares every fix on all five cases

parse:
  # No dollarmath: a page with maths would load MathJax from another host.
  myst_enable_extensions: [attrs_block, colon_fence, deflist, html_admonition, html_image]

latex:
  use_jupyterbook_latex: false

sphinx:
  recursive_update: true
  local_extensions:
    static_site: _ext
    workshop_slides: _ext
    downloads: _ext
    search: _ext
    generated_reference: _ext
  config:
    language: en
    myst_heading_anchors: 3
    nb_custom_formats:
      .py: [jupytext.reads, {fmt: "py:percent"}]
    nb_execution_show_tb: true
    nb_merge_streams: true
    nb_render_markdown_format: myst  # for tables that a cell computes
    # A view's HTML needs no kernel, so the site shows that in place of the live widget.
    nb_mime_priority_overrides: [[html, application/vnd.jupyter.widget-view+json, null]]
    nb_ipywidgets_js: {}
    html_static_path: [book/_static]
    html_css_files: [book.css, print.css]
    html_js_files: [decoder.js, tables.js, views.js]
    html_favicon: book/_static/icon.svg
    html_copy_source: false
    nb_code_prompt_show: Show the code
    nb_code_prompt_hide: Hide the code
    html_show_copyright: false
    html_theme_options:
      navbar_persistent: []  # otherwise the menu does not open on a phone
      navigation_with_keys: false
      home_page_in_toc: true
      logo: {text: DDP and the in-place error}
      search_bar_text: Search the course
      toc_title: On this page
      use_download_button: false  # lessons have their own, which gives a notebook
      use_fullscreen_button: false
      footer_content_items: []
      pygments_light_style: a11y-high-contrast-light
      pygments_dark_style: a11y-high-contrast-dark
