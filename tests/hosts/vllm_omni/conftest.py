import pytest
from hosts.vllm_omni import fake, real
from hosts.vllm_omni.serving import needs_vllm_omni


@pytest.fixture(scope="module", params=["fake", pytest.param("real", marks=needs_vllm_omni)])
def host(request, tmp_path_factory):
    module = fake if request.param == "fake" else real
    with module.installed(tmp_path_factory.mktemp("models")) as installed:
        yield installed
