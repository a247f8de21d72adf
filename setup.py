"""Installs the top-level source folders inside the one package `lapproof`. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

FOLDERS = ("configs", "monitor", "offline_verify", "vehicle")

setup(
    packages=[
        *find_packages(include=["lapproof", "lapproof.cli*"]),
        *(
            f"lapproof.{name}"
            for folder in FOLDERS
            for name in find_packages(include=[folder, f"{folder}.*"])
        ),
    ],
    package_dir={"lapproof": "lapproof", **{f"lapproof.{folder}": folder for folder in FOLDERS}},
)
