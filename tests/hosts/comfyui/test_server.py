"""The node in ComfyUI's real server: through its HTTP API, and in a browser."""

import json
import os
import shutil

import pytest
from hosts.comfyui.fake import ROOT
from hosts.comfyui.real import WAN
from hosts.comfyui.serving import PROMPT, page_of, serving
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.skipif(not os.environ.get("COMFYUI_PATH"), reason="needs a ComfyUI checkout at COMFYUI_PATH")

OPEN = """async name => {
    const workflow = await (await fetch(`/api/workflow_templates/sparse-dit/${name}.json`)).json();
    await app.loadGraphData(workflow);
    const unknown = app.graph.nodes.filter(node => !LiteGraph.registered_node_types[node.type]);
    return [unknown.map(node => node.type), (await app.graphToPrompt()).output];
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(os.environ["COMFYUI_PATH"], tmp_path_factory.mktemp("comfyui")) as running:
        yield running


def add_model(server, path):
    path = server.folder / "models" / path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def test_a_workflow_runs_through_the_http_api(real, server):
    wan = real.model("WAN21_T2V", **WAN | {"dim": 128, "num_heads": 1, "text_dim": 4096, "freq_dim": 256})
    save_file(wan.model.diffusion_model.state_dict(), add_model(server, "diffusion_models/tiny_wan.safetensors"))
    (saved,) = server.run(PROMPT)["outputs"]["6"]["latents"]
    assert load_file(server.folder / "output" / saved["filename"])["latent_tensor"].isfinite().all()
    log = (server.folder / "log").read_text()
    # ComfyUI spaces uni_pc's 30 steps as 31, so 7 are early. The other 13 that are computed have one sparse layer.
    assert "Passes: 20 computed, 10 forecast\nAttention calls: 13 sparse" in log and "Measured error" in log

    failed = server.run(PROMPT | {"2": ("SparseDiT", PROMPT["2"][1] | {"sparsity": "70"})})
    error = failed["status"]["messages"][-1][1]
    assert error["node_id"] == "2" and "sparsity" in error["exception_message"]


def test_each_example_opens_in_a_browser_and_the_server_accepts_it(server):
    playwright = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    examples = sorted((ROOT / "example_workflows").glob("*.json"))
    assert sorted(server.request("/workflow_templates")["sparse-dit"]) == sorted(path.stem for path in examples)
    folders = {"UNETLoader": "diffusion_models", "CLIPLoader": "text_encoders", "VAELoader": "vae"}
    for node in (node for path in examples for node in json.loads(path.read_text())["nodes"]):
        if folder := (folders | {"LoraLoaderModelOnly": "loras"}).get(node["type"]):
            add_model(server, f"{folder}/{node['widgets_values'][0]}")
    with page_of(server, playwright) as page:
        for path in examples:
            unknown, prompt = page.evaluate(OPEN, path.stem)
            assert unknown == [] and "SparseDiT" in {node["class_type"] for node in prompt.values()}
            # The server checks every input. The run itself then fails on the empty model files.
            assert server.request("/prompt", {"prompt": prompt})["node_errors"] == {}
