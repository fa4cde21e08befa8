"""Print pyproject.toml's dependencies for `pip install --requirement`, with `xgboost-cpu` in place of `xgboost`.

    python .ci/requirements.py [EXTRA ...] > requirements.txt
    pip install --requirement requirements.txt
    pip install --no-deps .

Both packages install the same files, so pyproject.toml names `xgboost`, which users are more likely to have. On Linux,
`xgboost-cpu` is 6 MB, whereas `xgboost` needs over 450 MB and can overwrite PyTorch's copy of NCCL.
"""

import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

PYPROJECT_PATH = Path(__file__).parents[1] / "pyproject.toml"
PROJECT_METADATA = tomllib.loads(PYPROJECT_PATH.read_text(encoding="utf-8"))["project"]
XGBOOST_PACKAGE = "xgboost" if sys.platform == "darwin" else "xgboost-cpu"  # macOS has only one build


def iter_extra_requirements(extra_names: list[str]) -> Iterator[str]:
    """Yield the requirements of `extra_names`, and recursively those of the extras that they include."""
    for extra_name in extra_names:
        for requirement in PROJECT_METADATA["optional-dependencies"][extra_name]:
            extras_match = re.fullmatch(r"clickheat\[(.+)]", requirement)
            if extras_match:
                yield from iter_extra_requirements(extras_match[1].split(","))
            else:
                yield requirement


for requirement in [*PROJECT_METADATA["dependencies"], *iter_extra_requirements(sys.argv[1:])]:
    print(re.sub(r"^xgboost\b", XGBOOST_PACKAGE, requirement))
