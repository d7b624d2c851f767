"""The wheels of .ci/wheels, in real ONNX Runtime: for Windows under Wine, for Arm under qemu."""

import compileall
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from support import ROOT, decoders, frozen, require

from glufuse import library

PYTHON = "3.11"  # later ones ask Windows about itself in a way that Wine 8 lacks


def wheel(platform):
    found = list(Path(os.environ.get("GLUFUSE_TEST_WHEELS", "dist")).glob(f"*{platform}.whl"))
    require(found, f"the {platform} wheel in $GLUFUSE_TEST_WHEELS")
    return found[0]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def install(prefix, system, packages, target, platforms, *requirements):
    """A Python from conda-forge, with the wheel and all that it needs."""
    require(shutil.which("micromamba"), "micromamba")
    create = [
        "micromamba",
        "create",
        "-qy",
        "-p",
        prefix,
        "-c",
        "conda-forge",
        "--platform",
        system,
    ]
    run(*create, f"python={PYTHON}", *packages, env=os.environ | {"CONDA_OVERRIDE_GLIBC": "2.28"})
    foreign = [f"--platform={name}" for name in platforms]
    foreign += [f"--python-version={PYTHON}", "--only-binary=:all:", "--target", prefix / target]
    # That ml_dtypes takes a second to import, and far longer under emulation.
    requirements += ("pytest", "ml_dtypes != 0.7.0")
    run(sys.executable, "-m", "pip", "install", "--no-compile", *foreign, *requirements)


def compile_imports(site):
    """Compiles the modules that this process has imported too, which would be slow under qemu."""
    own = sysconfig.get_path("purelib")
    for module in list(sys.modules.values()):
        path = Path(vars(module).get("__file__") or "")
        if path.is_relative_to(own):
            compileall.compile_file(site / path.relative_to(own), quiet=2)


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_a_linux_wheel_needs_only_an_old_c_library(machine, tmp_path):
    with zipfile.ZipFile(wheel(f"manylinux_2_28_{machine}")) as archive:
        path = archive.extract("glufuse/libglufuse.so", tmp_path)
        assert any(name.endswith("licenses/LICENSE") for name in archive.namelist())
    listing = run("readelf", "--dynamic", "--version-info", path)
    assert "GLIBCXX" not in listing
    for needed in re.findall(r"Shared library: \[(.*)\]", listing):
        assert re.match(r"lib(c|m|dl|pthread)\.so|ld-linux", needed)
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", listing))) <= 28


def test_x86_64(tmp_path):
    with zipfile.ZipFile(wheel("manylinux_2_28_x86_64")) as archive:
        archive.extractall(tmp_path)
    # Without `site`, an editable install cannot put itself first.
    paths = os.pathsep.join([str(tmp_path), str(ROOT / "tests"), *sys.path])
    program = "import glufuse, support.foreign; print(glufuse.library_path())"
    printed = run(sys.executable, "-S", "-c", program, env=os.environ | {"PYTHONPATH": paths})
    assert f"{len(frozen.PATHS)} ran on {library.instruction_set()}\n{tmp_path}" in printed


def test_arm_under_qemu(tmp_path):
    require(shutil.which("qemu-aarch64"), "qemu-user")
    packages, tags = ["sysroot_linux-aarch64=2.28", "libstdcxx"], ["_2_28", "_2_27", "2014"]
    platforms, prefix = [f"manylinux{tag}_aarch64" for tag in tags], tmp_path / "python"
    install(prefix, "linux-aarch64", packages, "site", platforms, wheel(platforms[0]))
    compile_imports(prefix / "site")
    root = prefix / "aarch64-conda-linux-gnu/sysroot"
    # ONNX Runtime crashes on the host's. These are the numbers of a Neoverse N1.
    core = "Features\t: fp asimd fphp asimdhp asimddp\nCPU implementer\t: 0x41\n"
    core += "CPU architecture: 8\nCPU variant\t: 0x3\nCPU part\t: 0xd0c\nCPU revision\t: 1\n"
    (root / "proc").mkdir()
    cores = (f"processor\t: {number}\n{core}\n" for number in range(os.cpu_count()))
    (root / "proc/cpuinfo").write_text("".join(cores))
    emulated = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", root, prefix / "bin/python"]
    paths = {"PYTHONPATH": f"{prefix / 'site'}:{ROOT / 'tests'}"}
    printed = run(*emulated, "-m", "support.foreign", env=os.environ | paths)
    assert f"{len(frozen.PATHS)} ran on neondot" in printed


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    """Runs Python for Windows."""
    require(shutil.which("wine"), "wine")
    folder = tmp_path_factory.mktemp("windows")
    prefix = folder / "python"
    # Later ones need pydantic, and Wine 8 loads no extension that is written in Rust.
    requirements = wheel("win_amd64"), "typer==0.18.*", "colorama"
    install(prefix, "win-64", [], "Lib/site-packages", ["win_amd64"], *requirements)
    settings = {"WINEPREFIX": str(folder / "wine"), "WINEDEBUG": "-all"}
    # numpy needs Microsoft's own C runtime, which comes with this Python, and Windows 10.
    settings |= {
        "WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe=d",
        "PYTHONPATH": f"Z:{ROOT / 'tests'}",
    }
    options = {"env": os.environ | settings, "stdin": subprocess.DEVNULL}
    run("wine", "winecfg", "-v", "win10", **options)
    yield lambda *given, cwd=folder: run("wine", prefix / "python.exe", *given, cwd=cwd, **options)
    subprocess.run(["wineserver", "-k"], **options)


def test_windows_under_wine(windows):
    printed = windows("-m", "support.foreign")
    assert f"{len(frozen.PATHS)} ran on {library.instruction_set()}" in printed


def test_the_commands_under_wine(windows, tmp_path):
    folder = decoders.genai_folder(tmp_path / "in")
    before = json.loads((folder / "genai_config.json").read_bytes())
    shutil.copy(decoders.LLAMA, folder / "decoder.onnx")

    def glufuse(*arguments):
        return json.loads(windows("-m", "glufuse", *arguments, "--json", cwd=tmp_path))

    for source in ("in", "out"):
        report = glufuse("optimize", source, "out", *["--everywhere"] * (source == "out"))
        assert report["sites"] and not report["warnings"]
    assert '"libglufuse.dll"' in (tmp_path / "out/genai_config.json").read_text()
    assert glufuse("verify", "in", "out")["top1_agreement"] == 1
    timed = glufuse("bench", "in/model.onnx", "out/model.onnx", "--seconds", "0")
    assert timed["b_resident_bytes"] > 1e7
    assert glufuse("restore", "out", "out")["restored"]
    assert json.loads((tmp_path / "out/genai_config.json").read_bytes()) == before


def test_the_library_outlives_its_options_under_wine(windows, tmp_path):
    decoders.genai_folder(tmp_path)
    program = """import gc, glufuse, numpy
for _ in range(2):
    session = glufuse.InferenceSession("model.onnx", cache_dir="cache")
    print(session.report.counts, session.run(None, {"x": numpy.ones((1, 32), "f")})[0].shape)
    del session
    gc.collect()"""
    assert windows("-Werror", "-c", program, cwd=tmp_path).count("{'MLP': 1} (1, 32)") == 2
