"""Each notebook runs from top to bottom, and shows its figures."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOK_DIRECTORY = Path(__file__).parents[2] / "notebooks"
each_notebook = pytest.mark.parametrize("path", sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem)


def get_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@each_notebook
def test_notebook_is_stored_without_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.outputs or cell.execution_count for cell in get_code_cells(notebook))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """One kernel for all notebooks, as starting one and importing torch costs more than most of them do."""
    with pytest.MonkeyPatch.context() as patch:
        # Away from the user's own kernels and start-up files, "python3" is the Python that runs the tests.
        for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("jupyter")))
        patch.delenv("MPLBACKEND", raising=False)
        patch.setenv("OMP_NUM_THREADS", "1")
        client = NotebookClient(
            nbformat.v4.new_notebook(), timeout=600, resources={"metadata": {"path": NOTEBOOK_DIRECTORY}}
        )
        with client.setup_kernel():
            yield client


@each_notebook
def test_notebook_runs_and_shows_each_figure_once(path, client, request):
    if "GTBENCH_SHARED" in path.read_text(encoding="utf-8"):
        request.getfixturevalue("shared")  # shared/data/arabidopsis: scores.npz and the three GTF files
    notebook = client.nb = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("%reset -f"))  # no name survives from another notebook
    for index, cell in enumerate(notebook.cells):
        client.execute_cell(cell, index)

    cells = get_code_cells(notebook)
    figure_counts = [sum("image/png" in output.get("data", {}) for output in cell.outputs) for cell in cells]
    assert figure_counts == [cell.source.count("plots.plot_") + cell.source.count(".plot(") for cell in cells]
    assert sum(figure_counts) >= 2
