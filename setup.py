"""Builds the compiled reader. Everything else is in setup.cfg."""

import sysconfig

from setuptools import Extension, setup

if sysconfig.get_config_var("Py_GIL_DISABLED"):
    setup()  # free-threaded Python has no stable ABI, so it gets the plain reader
else:
    # With no compiler the install goes on, and the plain reader gives the same rows.
    scan = Extension(
        "rp2_utils.read._scan", ["rp2_utils/read/_scan.c"], py_limited_api=True, optional=True
    )
    setup(ext_modules=[scan], options={"bdist_wheel": {"py_limited_api": "cp311"}})
