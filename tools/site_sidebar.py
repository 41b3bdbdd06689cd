"""Print the site's sidebar, in the order of the README's table of pages and of the notebooks' reading order."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

LINK = re.compile(r"\[([^\]]+)\]\(([^)#]+)\)")


def rows(text: str, heading: str) -> list[list[str]]:
    """The cells of each row with a link, in the table under `heading`."""
    section = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return [line.strip("| ").split("|") for line in section.splitlines() if line.startswith("|") and LINK.search(line)]


def sidebar() -> list[Any]:
    pages = [page for row in rows(Path("README.md").read_text(), "Manual") for _, page in LINK.findall("|".join(row))]
    index = "\n".join("".join(cell["source"]) for cell in json.loads(Path("nbs/index.ipynb").read_text())["cells"])
    chapters = rows(index, "Reading order")
    core = [
        {"section": title.strip(), "contents": [f"nbs/{page}" for _, page in LINK.findall(links)]}
        for title, links, *_ in chapters
    ]
    folders = [folder for row in chapters for folder, _ in LINK.findall("".join(row[2:]))]
    every = [{"section": name, "href": f"nbs/{name}/index.ipynb", "contents": f"nbs/{name}/**"} for name in folders]
    return [
        {"text": "Home", "href": "index.md"},
        {"section": "Manual", "contents": [page for page in dict.fromkeys(pages) if page.startswith("docs/")]},
        {"section": "How trainnb trains", "href": "nbs/index.ipynb", "contents": core},
        {"section": "All notebooks", "contents": every},
    ]


if __name__ == "__main__":
    print(yaml.safe_dump({"website": {"sidebar": {"contents": sidebar()}}}, sort_keys=False))
