"""TRL's `AsyncGRPOTrainer` without its training step, which needs a GPU. TRL's code makes every call."""

import asyncio
import time
from collections import defaultdict
from types import SimpleNamespace

import aiohttp
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer, AsyncRolloutLoop

NAME = "trl-policy"
SAMPLING = {"temperature": 0.7, "top_p": 0.95, "top_k": 0, "min_p": None}
MOST_ROLLOUTS = 200  # of each worker


class Trainer:
    def __init__(self, url, model, folder):
        base = AutoModelForCausalLM.from_pretrained(model)
        self.model = get_peft_model(base, LoraConfig(r=4, target_modules="all-linear"))
        self.accelerator, self.vllm_client = Accelerator(cpu=True), AsyncVLLMClient(url, timeout=300)
        self.args, self.model_version, self.rollout_worker = SimpleNamespace(max_staleness=1), 0, None
        self._lora_dir, self._lora_name, self._adapter_name = str(folder), NAME, "default"

    def can_sync_adapters(self):
        return AsyncGRPOTrainer._init_lora_sync(self, self.model)

    def step(self):
        with torch.no_grad():
            for parameter in filter(lambda each: each.requires_grad, self.model.parameters()):
                parameter += torch.randn_like(parameter) * 0.1
        AsyncGRPOTrainer._sync_weight_lora(self, time.time())


class Rollouts(AsyncRolloutLoop):
    """`made` has each request's body and TRL's reading of its reply."""

    def __init__(self, url, trainer):
        self.vllm_server_url, self.lora_name, self._trainer = url, NAME, trainer
        self.config = SimpleNamespace(**SAMPLING, max_completion_length=24, vllm_server_timeout=300)
        self.sampling_replay, self.num_sampler_logprobs, self.eos_token_ids = True, 0, [2]
        self._counters, self._bodies = defaultdict(float), {}
        self.made, self.is_over = [], False

    @property
    def model_version(self):
        return self._trainer.model_version

    @property
    def retries(self):
        return self._counters["rollout/vllm_retry_count"]

    async def run(self, workers):
        async with aiohttp.ClientSession() as self.session:
            await self._check_sampling_replay()
            await self._init_kv_cap()
            await asyncio.gather(*map(self._work, range(workers)))

    async def _work(self, worker):
        for turn in range(MOST_ROLLOUTS):
            if self.is_over:
                return
            record = await self.generate_one_turn([*range(5, 25), 30 + worker, 10 + turn])
            self.made.append((self._bodies[tuple(record.prompt_ids)], record))

    async def _post(self, path, payload, timeout):  # noqa: ASYNC109
        self._bodies[tuple(payload["prompt"])] = payload
        return await super()._post(path, payload, timeout)
