"""The linker keeps one copy of shared code, which may be for another instruction set."""

import subprocess

from support import driver


def test_no_kernel_has_code_that_the_linker_may_share():
    # The sanitized build inlines least, so it shows most.
    program = driver.build_sanitized() if driver.SANITIZE else driver.build("native")
    objects = list(program.parent.rglob("*_kernels.cc.o"))
    assert objects
    symbols = subprocess.check_output(["nm", "-C", "--defined-only", *objects], text=True)
    assert not [line for line in symbols.splitlines() if line.split()[1:2] in (["W"], ["T"])]
