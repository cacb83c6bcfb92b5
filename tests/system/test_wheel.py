import os
import subprocess
import sys
import sysconfig
import zipfile

from support.processes import ROOT, clean_environment


def test_the_demo_runs_from_a_wheel_built_from_the_sdist(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"phaseline"}
        wheel.extractall(tmp_path / "site")
    # -S leaves out the editable install, so only the wheel's own files can be found.
    path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    command = [sys.executable, "-S", "-m", "phaseline", "demo", "--yes", "--out", "out"]
    subprocess.run(command, cwd=tmp_path, env=clean_environment(PYTHONPATH=path), check=True)
    assert "class Member" in (tmp_path / "out/agents/codegen/entities.py").read_text()
