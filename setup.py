"""The C extension; pyproject.toml has the rest. If it cannot be built, NumPy does its work."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

is_abi3 = not sysconfig.get_config_var("Py_GIL_DISABLED")  # free-threaded Python has no stable ABI

setup(
    ext_modules=[
        Extension(
            "gpupca.native.extension",
            sorted(glob("gpupca/**/*.c", recursive=True)),
            depends=sorted(glob("gpupca/**/*.h", recursive=True)),
            include_dirs=["gpupca"],
            extra_compile_args=[
                "-std=gnu11",
                "-O3",
                "-g0",
                "-fvisibility=hidden",
                "-ffp-contract=off",  # so that every compiler and kernel gives the same bits
                "-fno-math-errno",  # these two let loops with roots and choices be vectorised
                "-fno-trapping-math",
            ],
            py_limited_api=is_abi3,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if is_abi3 else {},
)
