"""Builds the C++ planner, and lists the packages. Everything else is in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import Pybind11Extension
from setuptools import find_packages, setup

planner = Pybind11Extension(
    "lattice_attn._planner", ["csrc/module.cpp"], depends=sorted(glob("csrc/*.h")), cxx_std=17
)
packages = find_packages("kernels") + find_packages(include=["mgt", "mgt.*"])
setup(ext_modules=[planner], packages=packages)
