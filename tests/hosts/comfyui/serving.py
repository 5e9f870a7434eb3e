"""ComfyUI's own server on loopback, with this repository in its `custom_nodes`, and a browser on its page."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request

from hosts.comfyui.fake import ROOT

TEXT_NODE = """
import torch

class RandomText:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"number": ("INT", {})}})
    RETURN_TYPES, FUNCTION, CATEGORY = ("CONDITIONING",), "encode", "tests"

    def encode(self, number):
        return ([[torch.randn(1, 7, 4096, generator=torch.Generator().manual_seed(number)), {}]],)

NODE_CLASS_MAPPINGS = {"RandomText": RandomText}
"""
"""Stands in for a text encoder, which would be a download of several GB."""

PROMPT = {
    "1": ("UNETLoader", {"unet_name": "tiny_wan.safetensors", "weight_dtype": "default"}),
    "2": ("SparseDiT", {"model": ["1", 0], "config": "faithful", "min_tokens": "0"}),
    "3": ("RandomText", {"number": 1}),
    "4": ("EmptyHunyuanLatentVideo", {"width": 256, "height": 128, "length": 17, "batch_size": 1}),
    "5": (
        "KSampler",
        {"model": ["2", 0], "positive": ["3", 0], "negative": ["3", 0], "latent_image": ["4", 0], "seed": 0}
        | {"steps": 30, "cfg": 1.0, "sampler_name": "uni_pc", "scheduler": "simple", "denoise": 1.0},
    ),
    "6": ("SaveLatent", {"samples": ["5", 0], "filename_prefix": "clip"}),
}


def wait_for(function, seconds=240):
    """The first true result of `function`, which may fail to connect at first."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if result := function():
                return result
        time.sleep(0.5)
    raise TimeoutError


class Server:
    def __init__(self, folder, port):
        self.folder, self.address = folder, f"http://127.0.0.1:{port}"

    def request(self, path, body=None):
        request = urllib.request.Request(self.address + path, body and json.dumps(body).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
            return json.load(reply)

    def run(self, prompt):
        """The history of a workflow, once it has run."""
        nodes = {number: {"class_type": kind, "inputs": inputs} for number, (kind, inputs) in prompt.items()}
        name = self.request("/prompt", {"prompt": nodes})["prompt_id"]
        return wait_for(lambda: self.request(f"/history/{name}"))[name]


@contextlib.contextmanager
def serving(checkout, folder):
    (folder / "custom_nodes").mkdir(exist_ok=True)
    (folder / "custom_nodes/sparse-dit").symlink_to(ROOT)
    (folder / "custom_nodes/random_text.py").write_text(TEXT_NODE)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--cpu --listen 127.0.0.1 --port {port} --disable-api-nodes --database-url sqlite:///:memory:".split()
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-E", "main.py", *flags, "--base-directory", folder]
        process = subprocess.Popen(command, cwd=checkout, stdout=log, stderr=log)
    try:
        server = Server(folder, port)
        wait_for(lambda: process.poll() is not None or server.request("/queue"))
        assert process.poll() is None, (folder / "log").read_text()
        yield server
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def page_of(server, playwright, **options):
    """ComfyUI's page in Chromium, which can reach nothing else."""
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-gpu"]
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page(**options)
        page.set_default_timeout(180_000)
        page.request.post(f"{server.address}/settings", data={"Comfy.TutorialCompleted": True})
        page.goto(server.address)
        page.wait_for_function("() => window.app?.extensionManager && window.LiteGraph?.registered_node_types.KSampler")
        yield page
