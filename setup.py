"""What depends on the Python that builds; pyproject.toml has the rest."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

is_abi3 = not sysconfig.get_config_var("Py_GIL_DISABLED")  # free-threaded Python has no stable ABI

setup(
    install_requires=[
        "numpy>=2.1.2",
        "scipy>=1.14",
        "scikit-learn>=1.6",
        "threadpoolctl>=3.5",
        # Earlier ones have no free-threaded wheel, and no marker tells such a Python apart.
        "safetensors>=0.6.2" if is_abi3 else "safetensors>=0.9.0rc1",
        "ml_dtypes>=0.5",
        "typer>=0.29",
        "rich>=14.3",
        "filelock>=3.16",
    ],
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
            optional=True,  # NumPy does its work if it cannot be built
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if is_abi3 else {},
)
