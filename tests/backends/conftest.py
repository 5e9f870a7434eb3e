from ascend.conftest import card  # noqa: F401
