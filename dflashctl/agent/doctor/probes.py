"""A script for the job's interpreter: `python - MARK FUNCTION ARGUMENT...` prints JSON."""

from __future__ import annotations

import errno
import glob
import importlib
import importlib.util
import json
import os
import stat
import sys
import sysconfig
import warnings


def interpreter(*modules: str) -> object:
    # Debian's default scheme names /usr/local/include, where no header is. Triton avoids it too.
    include = sysconfig.get_paths("posix_prefix")["include"]
    folders = {sysconfig.get_path("purelib"), sysconfig.get_path("platlib")}
    return {
        "version": sys.version.split()[0],
        "prefix": sys.prefix,
        "isolated": sys.prefix != sys.base_prefix or os.path.isdir(sys.prefix + "/conda-meta"),
        "from_distribution": sys.base_prefix == "/usr",
        "include": include,
        "has_headers": os.path.isfile(include + "/Python.h"),
        "has_ensurepip": _installed("ensurepip"),
        "modules": [name for name in modules if _installed(name)],
        "distributions": sorted(
            os.path.basename(path)
            for folder in folders
            for path in glob.glob(glob.escape(folder) + "/*-info")
        ),
    }


def devices() -> object:
    """Try to open each NVIDIA device file, and return each one's error name or None."""
    faults: dict[str, str | None] = {}
    for path in sorted(["/dev/nvidiactl", "/dev/nvidia-uvm", *glob.glob("/dev/nvidia[0-9]*")]):
        try:
            if stat.S_ISCHR(os.stat(path).st_mode):
                os.close(os.open(path, os.O_RDWR))
                faults[path] = None
            else:
                faults[path] = "ENOTCHR"
        except OSError as error:
            faults[path] = errno.errorcode.get(error.errno or 0, "EIO")
    return faults


def cuda() -> object:
    import ctypes

    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return {"load_error": str(error), "code": None, "name": None, "devices": 0, "version": 0}
    count, version, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_char_p()
    code = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    driver.cuDriverGetVersion(ctypes.byref(version))
    driver.cuGetErrorName(code, ctypes.byref(name))
    return {
        "load_error": None,
        "code": code,
        "name": name.value.decode() if name.value else None,
        "devices": count.value,
        "version": version.value,
    }


def torch() -> object:
    """Describe torch's build, without a CUDA context that would take memory from a run."""
    module = importlib.import_module("torch")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = module.cuda.is_available()
        gpus = range(module.cuda.device_count() if available else 0)
        capabilities = [module.cuda.get_device_capability(gpu) for gpu in gpus]
    return {
        "version": str(module.__version__),
        "cuda": module.version.cuda,
        "available": available,
        "warning": " ".join(str(caught[0].message).split()) if caught else "",
        "architectures": module.cuda.get_arch_list(),
        "capabilities": [major * 10 + minor for major, minor in capabilities],
    }


def extension(name: str) -> object:
    if _installed("torch"):  # an extension finds torch's libraries only once they are loaded
        importlib.import_module("torch")
    return str(getattr(importlib.import_module(name), "__version__", ""))


def _installed(name: str) -> bool:
    spec = importlib.util.find_spec(name)
    return bool(spec and spec.origin)  # a plain folder of that name has no origin


if __name__ == "__main__":
    if sys.path[0] == "":
        del sys.path[0]
    answer = globals()[sys.argv[2]](*sys.argv[3:])
    print("\n" + sys.argv[1] + json.dumps(answer), flush=True)
    os._exit(0)  # a library may hang while it shuts down
