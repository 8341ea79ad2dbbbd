"""`offload serve` in a process of its own."""

import re
import signal
import subprocess
import sys
import threading
import time

import openai

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def wait_until(condition, timeout_s=300):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def restore_default_signals():
    """Restore SIGINT and SIGHUP in a child, which inherits their being ignored under nohup or `&`."""
    for name in {"SIGINT", "SIGHUP"} & signal.Signals.__members__.keys():
        signal.signal(signal.Signals[name], signal.SIG_DFL)


def client_of(url, api_key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, max_retries=0)


class ServerProcess:
    def __init__(self, model, *flags, env=None):
        command = [sys.executable, "-m", "offload", "serve", str(model), "--port", "0", *flags]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8", env=env)
        self.log = ""
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.wait()
        self.process.stderr.close()

    @property
    def url(self):
        wait_until(lambda: " at http" in self.log or not self._reader.is_alive())
        found = re.search(r" at (http\S+)", self.log)
        assert found, self.log
        return found[1]

    def wait(self):
        status = self.process.wait(timeout=120)
        self._reader.join()
        return status

    def _read(self):
        for line in self.process.stderr:
            self.log += line
