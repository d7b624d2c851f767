"""Measures this machine, and rewrites docs/benchmarks.md, docs/speed.svg and the README's table.

Each result is saved under build/benchmarks/ as soon as it is measured, so the same command resumes
a run that failed or was interrupted. No document is changed until every result is there, and
results from another processor, ONNX Runtime or build of the library are never used.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
import time
import traceback
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path

import harness
import sections
from machine import Machine, describe

PAGE, CHART = harness.ROOT / "docs/benchmarks.md", harness.ROOT / "docs/speed.svg"
README = harness.ROOT / "README.md"
SAVED = harness.ROOT / "build/benchmarks"
_BLOCK = re.compile(r"(<!-- begin generated: (\w+) -->\n).*?(<!-- end generated: \2 -->)", re.S)


class SavedResults:
    """Holds the raw results of one machine, in one JSON file for each section."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self.folder = machine, SAVED / machine.key

    def read(self, section: str) -> dict[str, harness.Result]:
        path = self.folder / f"{section}.json"
        return json.loads(path.read_text())["results"] if path.exists() else {}

    def write(self, section: str, results: Mapping[str, harness.Result]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        text = json.dumps({"machine": asdict(self._machine), "results": results}, indent=1)
        # Renaming means that an interruption cannot leave half a file.
        partial = self.folder / f"{section}.partial"
        partial.write_text(text)
        partial.replace(self.folder / f"{section}.json")


def measure(steps: sections.Steps, saved: SavedResults) -> list[str]:
    """Runs each step that has no saved result, and returns the names of those that failed."""
    failed, start = [], time.perf_counter()

    def log(message: str) -> None:
        minutes, seconds = divmod(round(time.perf_counter() - start), 60)
        print(f"[{minutes:2}:{seconds:02}] {message}", flush=True)

    for section, functions in steps.items():
        results, section_start = saved.read(section), time.perf_counter()
        missing = [name for name in functions if name not in results]
        log(f"{section}: {len(missing)} to measure, {len(functions) - len(missing)} saved earlier")
        for name in missing:
            step_start = time.perf_counter()
            try:
                results[name] = functions[name]()
            except Exception:  # ONNX Runtime's errors share no base class.
                traceback.print_exc()
                failed.append(f"{section}: {name}")
                log(f"  {name} FAILED")
            else:
                saved.write(section, results)
                log(f"  {name} took {time.perf_counter() - step_start:.0f} s")
        log(f"{section} took {time.perf_counter() - section_start:.0f} s")
    return failed


def require_blocks(path: Path, names: Collection[str]) -> None:
    """Exits unless the file has exactly these blocks, since any other would keep old figures."""
    found = [match[2] for match in _BLOCK.finditer(path.read_text("utf-8"))]
    if sorted(found) != sorted(names):
        sys.exit(f"{path} should have the generated blocks {list(names)}, but it has {found}.")


def with_blocks(path: Path, blocks: Mapping[str, str]) -> str:
    """Returns the file's text with the contents of each generated block replaced."""
    require_blocks(path, blocks)
    text = path.read_text("utf-8")
    return _BLOCK.sub(lambda match: f"{match[1]}\n{blocks[match[2]]}\n\n{match[3]}", text)


def write_documents(results: sections.Results, machine: Machine) -> None:
    """Makes all three texts before it writes one, so that an error leaves them all as they were."""
    texts = {
        PAGE: with_blocks(PAGE, sections.page_blocks(results, machine)),
        README: with_blocks(README, sections.readme_blocks(results, machine)),
        CHART: sections.draw_chart(results, machine),
    }
    for path, text in texts.items():
        path.write_text(text, "utf-8")
        print(f"Wrote {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=harness.FOLDER_HELP)
    parser.add_argument(
        "--redo",
        action="append",
        default=[],
        choices=[*sections.NAMES, "all"],
        help="discard this section's saved results and measure it again; may be repeated",
    )
    options = parser.parse_args()
    paths = {name: harness.model_path(options.folder, name) for name in sections.NEEDED_MODELS}
    if absent := " ".join(name for name, path in paths.items() if not path.exists()):
        sys.exit(f"Models are missing. Run: python models/export.py {options.folder} {absent}")
    require_blocks(PAGE, sections.PAGE_BLOCKS)
    require_blocks(README, sections.README_BLOCKS)

    machine, steps = describe(), sections.steps(options.folder)
    saved = SavedResults(machine)
    print(f"Measuring on {machine}.\nResults are saved in {saved.folder}.", flush=True)
    for section in steps if "all" in options.redo else options.redo:
        saved.write(section, {})
    if failed := measure(steps, saved):
        advice = "No document was changed. Run the command without --redo to retry these steps:"
        sys.exit("\n".join([advice, *failed]))

    results = {}
    for section, functions in steps.items():
        stored = saved.read(section)
        results[section] = {name: stored[name] for name in functions}
    write_documents(results, machine)


if __name__ == "__main__":
    main()
