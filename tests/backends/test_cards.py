from types import SimpleNamespace

import pynvml

from offload.backends.cuda.cards import Card, nvidia_cards


def test_a_card_that_cannot_be_described_hides_no_other(monkeypatch):
    def handle(index):
        if index == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return index

    driver = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": handle,
        "nvmlDeviceGetMemoryInfo": lambda _: SimpleNamespace(total=8, free=7),
        "nvmlDeviceGetName": lambda index: (b"\xf8" if index == 1 else b"RTX").decode(),
        "nvmlDeviceGetUUID": "GPU-{}".format,
    }
    for name, call in driver.items():
        monkeypatch.setattr(pynvml, name, call)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert nvidia_cards() == {"GPU-2": Card("RTX", 8, 7)}
