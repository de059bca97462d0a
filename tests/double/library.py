"""Compiles the double, in variants that stand for the drivers of different years."""

import hashlib
import os
import subprocess
from importlib.metadata import files
from pathlib import Path

SONAME = "libnvidia-ml.so.1"
HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "double"


def build(without=(), wide_entries=False):
    """The library's path. `without` holds patterns of the symbols that it must lack."""
    header = next(file for file in files("nvidia-nvml-dev") if file.name == "nvml.h").locate()
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.[ch]")))
    digest = hashlib.sha256(sources + repr((without, wide_entries)).encode()).hexdigest()
    library = CACHE / f"{digest[:16]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")  # Tests run in several processes.
        command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-pthread", "-O1", "-Wall"]
        command += [f"-I{Path(header).parent}", f"-Wl,-soname,{SONAME}", "-o", draft]
        command += ["-Wno-deprecated-declarations"]
        command += ["-DWIDE_ENTRIES"] * wide_entries + sorted(HERE.glob("*.c"))
        script = draft.with_name(f"{draft.name}.map")
        script.write_text(f"{{ local: {''.join(f'{name}; ' for name in without)}_none; }};")
        subprocess.run([*command, f"-Wl,--version-script={script}"], check=True)
        script.unlink()
        draft.replace(library)
    return library
