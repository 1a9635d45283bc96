"""Count a design's cells with Yosys."""

import re
import subprocess
from pathlib import Path


def cells(sources: Path, top: str) -> dict[str, int]:
    """Synthesise the Verilog under a folder for an UltraScale+ FPGA. The result is kept, and reused."""
    report = sources.parent.with_name(f"{sources.parent.name}.yosys.txt").resolve()
    files = [path for path in sorted(sources.rglob("*.v")) if path.stem != f"{top}_wrapper"]
    if not report.exists() or report.stat().st_mtime < max(path.stat().st_mtime for path in files):
        names = " ".join(str(path.relative_to(sources)) for path in files)
        script = f"read_verilog {names}; synth_xilinx -family xcup -flatten -noiopad -abc9 -top {top}"
        subprocess.run(
            ["yosys", "-q", "-p", f"{script}; tee -o {report} stat"],
            cwd=sources,
            check=True,
            capture_output=True,
        )
    return {
        name: int(count) for count, name in re.findall(r"^ +(\d+) +([A-Z]\w+)$", report.read_text(), re.M)
    }


def luts(counts: dict[str, int]) -> int:
    return sum(count for name, count in counts.items() if re.fullmatch(r"LUT\d", name))
