import pytest

from offload.checkpoint.layout import gguf_models, quant_of


def test_companion_files_are_not_gguf_models():
    models = ["Q8_0/m-imatrix-00001-of-00002.gguf", "m-MTP-Q4_0.gguf", "m-q5_k_m_imatrix.gguf"]
    others = [
        "mmproj-F16.gguf",
        "._m-Q4_0.gguf",
        "m.imatrix.gguf",
        "MTP/mtp-m-Q4_0.gguf",
        "dflash-m-Q8_0.gguf",
    ]
    assert gguf_models([*models, *others]) == models


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        ("Qwen3-8B.i1-IQ4_XS.gguf", "IQ4_XS"),
        ("model_q4_0_4_8.gguf", "Q4_0_4_8"),
        ("model-f16-q5_k_m_imatrix.gguf", "Q5_K_M"),
        ("Q6_K/model-00001-of-00002.gguf", "Q6_K"),
        ("model.gguf", "model.gguf"),
    ],
)
def test_quant_in_a_name(name, quant):
    assert quant_of(name) == quant
