"""The linker keeps one copy of shared code, which may be for another instruction set."""

import subprocess

import pytest
from support import driver


def test_no_kernel_has_code_that_the_linker_may_share():
    # The sanitized build inlines least, so it shows most.
    program = driver.build_sanitized() if driver.SANITIZE else driver.build("native")
    objects = list(program.parent.rglob("*_kernels.cc.o"))
    assert objects
    symbols = subprocess.check_output(["nm", "-C", "--defined-only", *objects], text=True)
    assert not [line for line in symbols.splitlines() if line.split()[1:2] in (["W"], ["T"])]


@pytest.mark.skipif(driver.SANITIZE or not driver.IS_X86, reason="reads optimized x86-64 code")
def test_every_function_with_wide_vectors_clears_their_upper_halves():
    """Otherwise the SSE code of the drivers runs more slowly after it."""
    objects = list(driver.build("native").parent.glob("CMakeFiles/avx2.dir/**/*.o"))
    listing = subprocess.check_output(["objdump", "-dC", "--no-show-raw-insn", *objects], text=True)
    wide = [function for function in listing.split("\n\n") if "%ymm" in function]
    assert len(wide) > 100
    assert [f.splitlines()[0] for f in wide if "ret" in f and "vzeroupper" not in f] == []
