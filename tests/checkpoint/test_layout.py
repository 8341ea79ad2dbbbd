from offload.checkpoint.layout import gguf_models


def test_what_is_published_beside_a_gguf_model_is_not_one():
    models = ["Q8_0/m-imatrix-00001-of-00002.gguf", "m-MTP-Q4_0.gguf", "m-q5_k_m_imatrix.gguf"]
    others = [
        "mmproj-F16.gguf",
        "._m-Q4_0.gguf",
        "m.imatrix.gguf",
        "MTP/mtp-m-Q4_0.gguf",
        "dflash-m-Q8_0.gguf",
    ]
    assert gguf_models([*models, *others]) == models
