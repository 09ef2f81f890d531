"""What the tests need of the packages that torch chooses."""

from importlib import metadata

from packaging.version import Version

OLDEST_TRITON = "3.6"


def triton_lack():
    """Why the Triton kernels cannot be tested here, or None. It does not import Triton."""
    try:
        found = metadata.version("triton")
    except metadata.PackageNotFoundError:
        return "needs Triton"
    if Version(found) < Version(OLDEST_TRITON):
        return f"needs Triton {OLDEST_TRITON} or newer, and {found} is installed"
    return None
