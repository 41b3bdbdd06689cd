project:
  type: website

format:
  html:
    theme: cosmo
    toc: true

website:
  title: trainnb
  search: true
  sidebar:
    style: docked
    collapse-level: 1
    contents: auto
