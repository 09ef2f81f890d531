"""The other loaders, each in an environment of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

_GRAPHBOLT = "torch==2.2.1 numpy<2 dgl==2.1.0 torchdata==0.7.1 pandas pydantic pyyaml setuptools"
_PIP = {"graphbolt": f"{_GRAPHBOLT} packaging", "tensorflow": "tensorflow-cpu"}
_MODULES = {
    "graphbolt": "dgl",
    "pyg": "pyg_lib",
    "pyg_shadow": "torch_sparse",
    "tensorflow": "tensorflow",
}
_CONDA = {
    "pyg": "pyg-lib=0.4.0=cpu* pytorch_geometric",
    "pyg_shadow": "pytorch_sparse=0.6.18 pytorch=*=cpu* pytorch_geometric",
}
# Keeps freed memory mapped, on huge pages. Half of GraphBolt's time is otherwise page faults.
TUNED_ALLOCATOR = (
    "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=8000000000"
)


def python_of(peer: str, envs: Path) -> Path:
    """The interpreter of a peer, which is installed first if need be."""
    folder = envs / peer
    python, module = folder / "bin" / "python", _MODULES[peer]
    if any(folder.glob(f"lib/python*/site-packages/{module}")):
        return python
    print(f"Installing {peer} in {folder}", flush=True)
    if peer in _PIP:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = [python, "-m", "pip", "install", "-q", *_PIP[peer].split()]
    elif conda := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None):
        install = [conda, "create", "-qy", "-p", folder, "-c", "conda-forge", *_CONDA[peer].split()]
    else:
        sys.exit(
            "PyG's samplers come from conda-forge. Install micromamba, or pass --peers graphbolt."
        )
    subprocess.run(install, check=True)
    return python
