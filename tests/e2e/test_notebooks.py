import concurrent.futures

import nbformat
from nbclient import NotebookClient

from tests.support import steps
from tests.support.command import ROOT, wait_for

SMALL = {"model.name": "mnist-cnn", "train.batch_size": 8, "cluster.nodes": 1}


def execute(name, folder, **parameters):
    """Gives each code cell's outputs."""
    notebook = nbformat.read(ROOT / "notebooks" / name, 4)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    cell.source += "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
    NotebookClient(notebook, timeout=400, resources={"metadata": {"path": folder}}).execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def test_the_local_notebook(tmp_path, digits):
    outputs = execute("local.ipynb", tmp_path, OVERRIDES=SMALL | {"data.source": str(digits)})
    assert float(outputs[1][-1].data["text/plain"]) > 0.9
    assert "accuracy" in outputs[2][-1].data["text/html"] and "learning_rate" in outputs[3][-1].data["text/html"]


def test_the_openshift_notebook(tmp_path, space, digits, kfp_server, monkeypatch):
    """The server is a fake, so the test runs what it was sent."""
    monkeypatch.setenv("KF_PIPELINES_ENDPOINT", kfp_server.url)
    kfp_server.course = ["RUNNING"]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        notebook = pool.submit(execute, "openshift-ai.ipynb", tmp_path, IMAGE="trainlane", WORKSPACE=str(space.root))
        try:
            wait_for(lambda: kfp_server.kept["runs"] or notebook.done())
            sent = kfp_server.only("runs")["runtime_config"]["parameters"]
            small = [f"{key}={value}" for key, value in SMALL.items()]
            steps.run(space, sent["name"], f"data.source={digits}", *small, recipe=sent["recipe"])
        finally:
            kfp_server.course = ["SUCCEEDED"]
        outputs = str(notebook.result())
    assert "/#/runs/details/" in outputs and "--- train-1, node 0 ---" in outputs
    assert "0 0 2 * * *" in outputs and "v0001" in outputs and not kfp_server.kept["recurringruns"]
