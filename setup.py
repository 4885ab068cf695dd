"""Maps the two folders whose import names differ from their place in the checkout."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["fmengine*"]), *find_packages("kernels"), "fmengine.presets"],
    package_dir={"fmengine": "fmengine", "fmkernels": "kernels/fmkernels", "fmengine.presets": "configs"},
    package_data={"": ["*.json", "py.typed"]},
)
