"""The installed package works outside the checkout, from a read-only directory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT_ROOT = Path(__file__).parents[2]
OFFLINE_FLAGS = ["--no-deps", "--no-index", "--no-build-isolation"]


def run_pip(subcommand, *arguments):
    command = [sys.executable, "-m", "pip", subcommand, "--quiet", *OFFLINE_FLAGS, *map(str, arguments)]
    subprocess.run(command, check=True)


def build_wheel(output_directory):
    run_pip("wheel", "--wheel-dir", output_directory, PROJECT_ROOT)
    return next(output_directory.glob("*.whl"))


def get_git_url():
    if not (PROJECT_ROOT / ".git").exists():
        pytest.skip("the project root is not a Git repository")
    return f"git+{PROJECT_ROOT.as_uri()}"


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_read_only_install_runs_the_demo(source, tmp_path):
    site_directory = tmp_path / "site"
    run_pip("install", "--target", site_directory, build_wheel(tmp_path) if source == "wheel" else get_git_url())
    installed_paths = sorted(site_directory.rglob("*"))
    for path in (site_directory, *installed_paths):
        path.chmod(path.stat().st_mode & ~0o222)
    environment = os.environ | {"PYTHONPATH": str(site_directory), "NETJOIN_CACHE_DIR": str(tmp_path / "cache")}

    def run_command(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    module_paths = run_command(
        sys.executable, "-c", "import netjoin, netjoin_workers; print(netjoin.__file__, netjoin_workers.__file__)"
    )
    assert module_paths.count(str(site_directory)) == 2
    assert "recall 1.0000" in run_command(site_directory / "bin/netjoin", "demo")
    assert "The page is" in run_command(site_directory / "bin/netjoin", "report", "netjoin-demo/out")
    # The root user ignores permissions, so check that no file was created.
    assert sorted(site_directory.rglob("*")) == installed_paths
