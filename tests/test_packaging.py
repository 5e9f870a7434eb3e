import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_only_the_package_and_generates_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "outputs", "*.egg-info", "__pycache__"))
    subprocess.run([sys.executable, "-m", "build", "--wheel", source], check=True, capture_output=True)
    (wheel,) = (source / "dist").glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        archive.extractall(site)
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"sparse_dit"}
    files = {path.relative_to(source).as_posix() for path in (source / "sparse_dit").rglob("*") if path.is_file()}
    assert files <= names

    program = (
        f"import sys; sys.path.insert(0, {str(site)!r}); from sparse_dit import cli; "
        f"assert cli.__file__.startswith({str(site)!r}); sys.exit(cli.main(sys.argv[1:]))"
    )
    flags = ["generate", "--config", "fast", "--frames", "1", "--steps", "2"]
    result = subprocess.run([sys.executable, "-c", program, *flags], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "outputs" / "clip.png").exists()
