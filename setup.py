"""Builds the C++ planner. Everything else is in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

planner = Pybind11Extension(
    "lattice_attn._planner", ["csrc/module.cpp"], depends=sorted(glob("csrc/*.h")), cxx_std=17
)
setup(ext_modules=[planner])
