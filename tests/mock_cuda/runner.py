"""Building the mock for the installed torch, and the environment of a Python that runs on it."""

import fcntl
import hashlib
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

CARDS = ("h100", "rtx6000")

_NATIVE = Path(__file__).parent / "native"
_ROOT = Path(__file__).parents[2]
_PACKAGES = Path(sysconfig.get_path("platlib"))
# pip installs both with torch. CUDA's own headers include a few that only Triton ships.
_HEADERS = _PACKAGES / "nvidia/cu13/include", _PACKAGES / "triton/backends/nvidia/include"


def environment(card: str = "h100", gpus: int = 8) -> dict[str, str]:
    """Build the mock if needed. Whatever it compiles is kept in MOCK_CUDA_CACHE."""
    if not all((folder / "cuda.h").exists() for folder in _HEADERS):
        sys.exit(
            f"error: {sys.executable} has no CUDA 13 build of torch\n"
            "  install one with: pip install torch==2.11.0 transformers"
        )
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dflash-mock-cuda"
    cache = Path(os.environ.get("MOCK_CUDA_CACHE") or default).absolute()
    library = _built(cache)
    return {
        **os.environ,
        "MOCK_CUDA_CARD": card,
        "MOCK_CUDA_GPUS": str(gpus),
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")])),
        # Autotuning means nothing here, so its choices must never reach a real GPU.
        "TORCHINDUCTOR_CACHE_DIR": str(cache / card),
        "TRITON_CACHE_DIR": str(cache / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(cache / "bytecode"),
    }


def _built(cache: Path) -> Path:
    inputs = [path.read_bytes() for path in sorted(_NATIVE.iterdir())]
    inputs.append((_PACKAGES / "torch/version.py").read_bytes())
    folder = cache / hashlib.sha256(b"".join(inputs)).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    library, link = folder / "libcuda.so.1", folder / "libcuda.so"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not link.exists():
            _compile(library)
            link.symlink_to(library.name)
    return library


def _compile(library: Path) -> None:
    """Each call that native/ does not define does nothing, and succeeds."""
    stubs = library.with_name("stubs.c")
    stubs.write_text(
        "".join(f"__attribute__((weak)) int {n}() {{ return 0; }}\n" for n in _calls())
    )
    options = ["-O1", "-Wall", "-Werror", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    # With -Bsymbolic, the mock's calls of its own functions cannot go to the real libraries.
    options += ["-Wl,-Bsymbolic", *(f"-isystem{folder}" for folder in _HEADERS)]
    sources = [*sorted(_NATIVE.glob("*.cpp")), "-xc", stubs]
    subprocess.run(["g++", *options, *map(str, sources), "-o", library], check=True)


def _calls() -> list[str]:
    """What torch imports from the runtime and cuBLAS, and all that the driver exports."""
    users = [
        _PACKAGES / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")
    ]
    imported = subprocess.check_output(["nm", "-D", "--undefined-only", *users], text=True)
    names = re.findall(r" ((?:__cuda|cuda[A-Z]|cublas)\w+)", imported)
    driver = (_HEADERS[0] / "cuda.h").read_text()
    names += re.findall(r"(?:CUDAAPI |#define cu\w+ +(?:__CUDA_API_PT\w+\()?)(cu\w+)", driver)
    return sorted(set(names))
