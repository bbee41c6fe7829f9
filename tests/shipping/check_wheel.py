"""Run by .ci/shipping. The wheel is built through symlinks, so it could lack a folder without an error."""

import re
import subprocess
import sys
import zipfile

from harness.servers import ROOT


def test_the_wheel_that_the_image_builds_holds_every_module_and_the_page_and_nothing_else(tmp_path):
    sent_to_docker = re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    (source := tmp_path / "source").mkdir()
    subprocess.run(
        ["cp", "-a", *filter(lambda name: (ROOT / name).exists(), sent_to_docker), source],
        cwd=ROOT,
        check=True,
    )
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, source]
    subprocess.run(command, check=True, timeout=300)

    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = subprocess.check_output(
        ["find", "-L", "sameseed", "-name", "*.py"], cwd=ROOT, text=True
    ).split()
    page = [str(file.relative_to(ROOT)) for file in (ROOT / "sameseed/frontend/page/static").iterdir()]
    assert shipped == {*modules, *page, "sameseed/py.typed"}
