"""Stops a build from a checkout without symlinks, which would otherwise make an empty wheel."""

from pathlib import Path

from setuptools import setup

for folder in ("core", "frontend", "kernels", "workers", "deployments"):
    if not (Path(__file__).parent / "sameseed" / folder).is_dir():
        raise SystemExit(f"sameseed/{folder} is not a symlink. Clone with `git clone -c core.symlinks=true`.")

setup()
