"""The notebooks of the manual run without errors."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient


@pytest.mark.parametrize(
    ("name", "result", "expected"),
    [
        ("segments", "len(segments), segments['segment'].nunique()", "1500 4"),
        ("research", "len(scores), table.loc['mine', 'skill'] > 0", "3000 True"),
    ],
)
def test_notebook_computes_expected_result_and_displays_images(name, result, expected, tmp_path):
    notebook = nbformat.read(Path(__file__).parents[1] / "docs" / f"{name}.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(f"print({result})"))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert notebook.cells[-1].outputs[0].text.strip() == expected
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ()))
