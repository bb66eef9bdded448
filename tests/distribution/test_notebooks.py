"""The notebooks run at their small size, satisfy their claims, and are stored without outputs."""

import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
# Each claim is asserted in a cell appended to its notebook.
CLAIMS = {
    "first_join": ["len(result) == 2000", "accuracy > 0.9", "findings['passed']"],
    "text_dedup": ["0 < len(dropped) < len(texts) / 2", "leaks['before'] > leaks['after'] == 0"],
    "nearest_place": [
        "10 < towns.km.median() < 50",
        "0 < len(remote) < len(towns) / 5",
        "len(larger) == len(towns) - 1",
    ],
    "record_linkage": [
        "edits.right[edits.distance == 0].mean() > 0.8 > edits.right[edits.distance == 3].mean()",
        "shared.right.sum() > 1000",
    ],
    "unknown_light": ["found['lines'] > 0.8 > 2 * found['points']", "np.median(abs(as_lines.position - light)) < 0.01"],
    "eps_and_recall": [
        "all(ratio <= 1 + eps for (_, eps), ratio in runs.loc['eps']['worst ratio'].items())",
        "(runs.loc['recall'].recall >= 0.8).all()",
    ],
}


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_plots(path, tmp_path, monkeypatch):
    monkeypatch.setenv("NETJOIN_SMALL", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    if sys.version_info >= (3, 15) and any("import onnxruntime" in cell.source for cell in notebook.cells):
        pytest.importorskip("onnxruntime", reason="this notebook needs onnxruntime, which has no build for Python 3.15")
    notebook.cells += [nbformat.v4.new_code_cell(f"assert {claim}") for claim in CLAIMS[path.stem]]
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    mime_bundles = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in bundle for bundle in mime_bundles)
    for bundle in mime_bundles:
        if bundle.get("text/plain", "").startswith(("<netjoin", "Plan(")):
            assert "<table" in bundle.get("text/html", "")
    assert f"({path.name})" in (NOTEBOOKS / "README.md").read_text()
