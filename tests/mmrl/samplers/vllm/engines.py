"""Real vLLM engines, on this machine's loopback, and models that they can run."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.request import urlopen

import torch
import transformers as tf

from tests.mmrl.scaling.launch import PATIENCE, free_port
from tests.tiny import save_tiny_model

LOCAL = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
LOCAL |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "OMP_NUM_THREADS": "1"}
LOCAL |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_LOGGING_LEVEL": "ERROR"}
if not torch.cuda.is_available():
    LOCAL["TORCH_COMPILE_DISABLE"] = "1"  # even an eager engine compiles its sampler, which takes a minute
# An engine in this process changes its environment, which others must not inherit.
ENVIRONMENT = os.environ | LOCAL
SMALL = {"enforce_eager": True, "max_model_len": 1024, "kv_cache_memory_bytes": 2**28, "skip_mm_profiling": True}


@contextmanager
def serve(model, dtype, folder):
    """The address of a server that was started as the docs say."""
    port, log = free_port(), folder / "log.txt"
    words = f"""
        --host 127.0.0.1 --port {port} --dtype {dtype} --gpu-memory-utilization 0.1 --load-format dummy
        --enforce-eager --max-model-len 1024 --kv-cache-memory-bytes {2**28} --skip-mm-profiling
        --enable-scale-out --worker-extension-cls mmrl.samplers.VLLMWorker
        --logprobs-mode processed_logprobs --no-mm-device-do-normalize
    """.split()
    if not torch.cuda.is_available():
        words.append("--no-enable-chunked-prefill")  # a CPU engine dies if it splits a seeded request's prompt
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *words]
    environment = ENVIRONMENT | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_HTTP_MAX_REQUEST_BODY_SIZE": "0"}
    environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # one process fewer on a CPU
    with log.open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + PATIENCE
        while not _answers(url):
            assert process.poll() is None, log.read_text()[-6000:]
            assert time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(1)
        yield url
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _answers(url):
    with suppress(OSError), urlopen(f"{url}/health", timeout=5):
        return True
    return False


def save_wide_model(kind, folder):
    """A tiny model, with heads as wide as vLLM's attention kernels need."""
    config = tf.AutoConfig.from_pretrained(save_tiny_model(kind, folder))
    generation = tf.GenerationConfig.from_pretrained(folder)
    text, vision = config.text_config, config.vision_config
    text.update({"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1})
    vision.hidden_size = 128
    if kind != "qwen2_5_vl":
        text.head_dim = 64
    if kind == "smolvlm":
        config.tie_word_embeddings = text.tie_word_embeddings = False
    else:
        text.rope_parameters["mrope_section"] = [12, 10, 10]
        if kind == "qwen3_vl":
            text.rope_parameters["mrope_interleaved"] = True  # as the real models have it
        vision.out_hidden_size = 128
        config.tie_word_embeddings = text.tie_word_embeddings = kind == "qwen2_5_vl"  # as the 3B model has it
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = tf.AutoModelForImageTextToText.from_config(config)
    model.generation_config = generation
    model.save_pretrained(folder)
    return str(folder)
