"""Installing rollbus into a new virtual environment, as a user would, but over this environment's dependencies."""

import subprocess
import sys
import sysconfig

from tests.docs.markdown import ROOT


def install_wheel(directory):
    """Build a wheel of the working tree, and install it. Returns the virtual environment."""
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={directory}"]
    subprocess.run(build, cwd=ROOT, check=True)
    (wheel,) = directory.glob("*.whl")
    return _install(wheel, directory / "venv")


def install_git_url(directory):
    """Install this repository's last commit, without any change that is not committed. Returns the virtual environment."""
    return _install(f"git+{ROOT.as_uri()}", directory / "venv")


def _install(requirement, venv):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    # Python reads no .pth files in a directory that a .pth file names, so the editable checkout stays out of reach.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin" / "python"]
    subprocess.run([*pip, "install", "--quiet", "--ignore-installed", *offline, requirement], check=True)
    return venv
