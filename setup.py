"""Maps the top-level source folders into the `edge` package. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

MAPPED = ("calibration", "cpp_ext", "export", "runtime")

packages = set(find_packages(include=["edge", "edge.*"]))
for folder in MAPPED:
    packages |= {f"edge.{name}" for name in find_packages(include=[folder, f"{folder}.*"])}

setup(
    packages=sorted(packages),
    package_dir={"edge": "edge"} | {f"edge.{folder}": folder for folder in MAPPED},
    package_data={"edge": ["py.typed"], "edge.export": ["*.html"], "edge.models": ["starters/*/*"]},
)
