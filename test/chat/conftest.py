"""The templates that every rendering test runs on."""

import pytest

from harness import MODEL_DATA, TEST_MODEL

PUBLISHED = ["Qwen3.5-2B-and-smaller", "Qwen3.5-4B-and-larger", "Qwen3.6", "Qwen3.8"]


@pytest.fixture(params=["test model", *PUBLISHED])
def template(request):
    if request.param == "test model":
        return TEST_MODEL / "chat_template.jinja"
    if not MODEL_DATA.is_dir():
        pytest.skip(f"the published templates are not in {MODEL_DATA}")
    return MODEL_DATA / f"{request.param}.chat_template.jinja"
