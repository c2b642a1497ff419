import pytest


@pytest.fixture(autouse=True)
def _loops_with_loaded_bounds(monkeypatch):
    """vLLM's metadata kernels have them, and Triton 3.6 cannot interpret them with a recent numpy."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index_too)
