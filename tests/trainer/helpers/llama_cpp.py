"""A real llama.cpp: its converter to GGUF, and its server on a loopback port.

`need_llama_cpp` in scripts/setup.sh installs both. Run as a program, this file is the server.
"""

import contextlib
import importlib
import json
import subprocess
import sys
import tempfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

CONVERTER = Path(sys.prefix) / "llama.cpp"


def _module(name):
    assert CONVERTER.is_dir(), f"there is no {CONVERTER}: scripts/test installs it"
    with mock.patch("sys.path", [str(CONVERTER), str(CONVERTER / "gguf-py"), *sys.path]):
        return importlib.import_module(name)


def convert(folder, outfile, target=None, outtype="f32"):
    """Convert a Hugging Face model to GGUF. A drafter needs its `target` folder."""
    arguments = [folder, "--outtype", outtype, "--outfile", outfile]
    run_converter([*arguments, "--target-model-dir", target] if target else arguments)
    return Path(outfile)


def run_converter(arguments):
    """Run convert_hf_to_gguf.py in this process, and teach it the tokenizer of tiny.py."""
    converter, model = _module("convert_hf_to_gguf"), _module("conversion.base").TextModel
    recognize = model.get_vocab_base_pre

    def name_the_tokenizer(self, tokenizer):
        if json.loads(tokenizer.backend_tokenizer.to_str())["model"].get("merges"):
            return recognize(self, tokenizer)
        # The converter knows only published tokenizers, and the server wants at least one merge.
        # This one joins two zero bytes, which no test's text has.
        self.gguf_writer.add_token_merges(["Ā Ā"])
        return "gpt-2"

    with (
        mock.patch.object(model, "get_vocab_base_pre", name_the_tokenizer),
        mock.patch("sys.argv", ["convert_hf_to_gguf.py", *map(str, arguments)]),
    ):
        converter.main()


def metadata(gguf):
    fields = _module("gguf").GGUFReader(gguf).fields
    return {name: field.contents() for name, field in fields.items()}


@dataclass
class Server:
    address: str  # such as http://127.0.0.1:40123
    api_key: str | None = None

    @property
    def endpoint(self):
        """The base URL of the OpenAI-compatible API."""
        return f"{self.address}/v1"

    def post(self, path, **body):
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        request = urllib.request.Request(self.address + path, json.dumps(body).encode(), headers)
        no_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with no_proxy.open(request, timeout=300) as response:
            return json.load(response)

    def chat(self, prompt, max_tokens):
        """The greedy answer to one user message, with llama.cpp's `timings`."""
        messages = [{"role": "user", "content": prompt}]
        settings = {"max_tokens": max_tokens, "temperature": 0, "cache_prompt": False}
        return self.post("/v1/chat/completions", messages=messages, **settings)


@contextlib.contextmanager
def serve(
    model, drafter=None, drafts=None, api_key=None, slots=1, context=256, port=0, threads=None
):
    """Serve a GGUF file until the block ends.

    `drafter` is a GGUF file that proposes `drafts` tokens at a time. The server answers `slots`
    requests at once, each of at most `context` tokens. Port 0 is any free one. Without
    `threads` it has one, and computes attention in fp32, so that its argmax is torch's.
    """
    settings = [
        str(model),
        drafter and str(drafter),
        drafts,
        api_key,
        slots,
        context,
        port,
        threads,
    ]
    command = [sys.executable, __file__, json.dumps(settings)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stderr=log, **pipes) as process,
    ):
        try:
            address = next((line for line in process.stdout if line.startswith("http://")), None)
            assert address, "llama.cpp did not start"
            yield Server(address.strip(), api_key)
        except BaseException:
            log.seek(0)
            print(log.read(), file=sys.stderr)
            raise
        finally:
            process.kill()


def _run_server(model, drafter, drafts, api_key, slots, context, port, threads):
    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path = model
    params.hostnames, params.port, params.offline = ["127.0.0.1"], port, True
    params.api_keys = [api_key] if api_key else []
    params.n_parallel, params.n_ctx = slots, slots * context
    draft = params.speculative.draft
    for each in (params, draft):
        each.cpuparams.n_threads = each.cpuparams_batch.n_threads = threads or 1
        if not threads:
            each.cache_type_k = each.cache_type_v = xllamacpp.ggml_type.GGML_TYPE_F32
    if not threads:
        params.flash_attn_type = xllamacpp.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED
    if drafter:
        kinds = xllamacpp.common_speculative_type
        params.speculative.types = [kinds.COMMON_SPECULATIVE_TYPE_DRAFT_DFLASH]
        draft.mparams.path, draft.n_max = drafter, drafts
    server = xllamacpp.Server(params)
    print(f"\n{server.listening_address}", flush=True)
    # The pipe closes when the test's process ends, however it ends.
    sys.stdin.read()


if __name__ == "__main__":
    _run_server(*json.loads(sys.argv[1]))
