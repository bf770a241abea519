"""csrc/onnxruntime.h against onnxruntime's own header, which must be on the compiler's path."""

import re
import subprocess

import pytest

from graphbuilder.kernels.sources import SOURCES

OURS = SOURCES / "onnxruntime.h"


@pytest.mark.header
@pytest.mark.parametrize("struct", ["OrtApi", "OrtCustomOp"])
def test_each_member_lies_where_onnxruntime_has_it(tmp_path, struct):
    body = re.search(rf"^struct {struct} {{(.*?)^}};", OURS.read_text(), re.DOTALL | re.MULTILINE)[1]
    members = re.findall(r"\*([A-Z]\w+)[),;]", body)
    assert len(members) > 15
    prints = "".join(f'printf("{name} %zu\\n", offsetof({struct}, {name}));' for name in members)

    def offsets(header):
        source = (
            f'#include <stddef.h>\n#include <stdio.h>\n#include "{header}"\nint main(void) {{ {prints} }}'
        )
        subprocess.run(["cc", "-xc", "-", "-o", tmp_path / "offsets"], input=source, text=True, check=True)
        return subprocess.check_output([tmp_path / "offsets"], text=True)

    assert offsets(OURS) == offsets("onnxruntime_c_api.h")
