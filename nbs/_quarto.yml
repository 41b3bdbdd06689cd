project:
  type: website

format:
  html:
    theme: cosmo
    toc: true
    # Room for lines of 120 columns.
    grid: {body-width: 1050px}
    code-overflow: wrap

website:
  title: trainnb
  search: true
  page-navigation: true
  sidebar:
    style: docked
    collapse-level: 1

# Written by tools/build-site.
metadata-files: [sidebar.yml]
