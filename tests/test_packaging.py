"""Installed outside the checkout, from the sdist's wheel or a git URL, beside a user's own `quant.py`."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.test_docs import ROOT, code_in

SOURCES = {"fusion": "fusion", **{name: f"fusion/{name}" for name in ("cpu_kernels", "gpu_kernels", "quant")}}


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    """Uses the dependencies and the build tools that are here already, so it needs no network."""
    run(sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-build-isolation", "--no-index", "--quiet")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy of what a build needs, since building leaves files behind."""
    folder = tmp_path_factory.mktemp("project")
    for name in (*SOURCES, "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "CHANGELOG.md"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def sdist(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    build = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", build, folder, cwd=shutil.copytree(project, folder / "source"))
    return next(folder.glob("fusion_jit-*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", sdist, "--wheel-dir", folder, "--no-cache-dir")
    return next(folder.glob("fusion_jit-*-py3-none-any.whl"))


@pytest.fixture(scope="module", params=["wheel", "git"])
def site(request, project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    if request.param == "wheel":
        source = request.getfixturevalue("wheel")
    elif shutil.which("git") or os.environ.get("CI"):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
        for arguments in (("init",), ("add", "."), (*identity, "commit", "-m", "Release")):
            run("git", *arguments, cwd=project)
        source = f"git+{project.as_uri()}"
    else:
        pytest.skip("git is not installed")
    pip("install", source, "--target", folder, "--no-compile")
    return folder


def test_the_sdist_holds_the_changelog_and_no_tests(sdist):
    with tarfile.open(sdist) as archive:
        top = {name.split("/")[1] for name in archive.getnames() if "/" in name}
    assert "CHANGELOG.md" in top and "tests" not in top


def test_the_wheel_holds_all_the_source_under_one_name(project, wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = ((name, path) for name in SOURCES for path in (project / name).rglob("*") if path.is_file())
    assert packed == {f"{SOURCES[name]}/{path.relative_to(project / name).as_posix()}" for name, path in files}
    assert "fusion/py.typed" in packed


def test_the_readme_example_runs_beside_a_users_quant_module(site, device, tmp_path):
    (tmp_path / "quant.py").write_text("MINE = True\n")
    checks = f"""
import quant
assert quant.MINE and fx.__file__.startswith({str(site)!r})
assert np.allclose(result, head.__wrapped__(x, y), atol=1e-6)
assert fx.quantize(np.float32([1.0]), fx.QParams(0.5)).codes[0] == 2
"""
    (tmp_path / "example.py").write_text(code_in(ROOT / "README.md") + checks)
    others = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and path != str(ROOT)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *others]), "FUSION_DEVICE": device}
    output = run(sys.executable, "example.py", cwd=tmp_path, env=environment)
    assert f"map on {'cpu' if device == 'cpu' else 'opencl'}" in output
    assert "cpu" in run(sys.executable, site / "bin" / "fusion", "devices", cwd=tmp_path, env=environment)
