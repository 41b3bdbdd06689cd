"""Hand the packaging facts in settings.ini to setuptools."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

ini = ConfigParser(interpolation=None)
ini.read_string(Path(__file__).with_name("settings.ini").read_text(encoding="utf-8"))
package = ini["package"]


def lines(value: str) -> list[str]:
    return value.strip().splitlines()


extras = {name: lines(value) for name, value in ini["extras"].items()}
extras["all"] = [requirement for name, value in extras.items() if name != "dev" for requirement in value]

setup(
    author=package["author"],
    license_expression=package["license"],
    install_requires=lines(package["requirements"]),
    extras_require=extras,
    entry_points={name: lines(value) for name, value in ini["entry_points"].items()},
    # The recipes have one source, the top-level folder, and are installed inside the package.
    packages=[*find_packages(include=["trainnb*"]), "trainnb.recipes"],
    package_dir={"trainnb.recipes": "recipes"},
    package_data={
        "": ["presets/*.yaml", "*.js", "*.css", "*.html"],
        "trainnb": ["profiles/*", "samples/**/*", "py.typed"],
        "trainnb.recipes": ["*.ipynb"],
    },
)
