"""The package's outside: real types for its public names, and no torch until a rank needs it."""

import subprocess
import sys
from pathlib import Path

import pytest

import ddpviz

FORMAT_1 = Path(__file__).parent / "trace" / "format-1.json"


def test_importing_ddpviz_and_reading_a_trace_loads_neither_torch_nor_the_course():
    code = (
        "import sys, ddpviz, ddpviz.cli; ddpviz.run, ddpviz.explain; ddpviz.load(sys.argv[1]).timeline().page();"
        "print([name for name in ('torch', 'ddpviz.course') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code, FORMAT_1], text=True).strip() == "[]"


@pytest.mark.slow
@pytest.mark.course
def test_every_public_name_has_its_real_type(tmp_path):
    from mypy import api

    program = tmp_path / "program.py"
    program.write_text(
        "\n".join(["import ddpviz", *(f"reveal_type(ddpviz.{name})" for name in ddpviz.__all__)])
    )
    # With the project's own settings, mypy reuses what `make lint` has cached about torch.
    revealed = [line for line in api.run([str(program)])[0].splitlines() if "Revealed" in line]
    assert len(revealed) == len(ddpviz.__all__)
    assert [line for line in revealed if '"def ' not in line and '"Overload(' not in line] == []
