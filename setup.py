"""Builds the compiled reader and scorer. Everything else is in setup.cfg."""

import sysconfig

from setuptools import Extension, setup

if sysconfig.get_config_var("Py_GIL_DISABLED"):
    setup()  # free-threaded Python has no stable ABI, so it gets the plain reader
else:
    # With no compiler the install goes on, and the plain ones give the same rows.
    extensions = [
        Extension(name, [f"{name.replace('.', '/')}.c"], py_limited_api=True, optional=True)
        for name in ("rp2_utils.read._scan", "rp2_utils.kernels._score")
    ]
    setup(ext_modules=extensions, options={"bdist_wheel": {"py_limited_api": "cp311"}})
