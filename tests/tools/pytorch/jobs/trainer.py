"""transformers' Trainer on a tiny Llama. The argument is "npu" for HCCL, or "cpu" for gloo."""

import os
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

on_cpu = sys.argv[1] == "cpu"
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)
model = LlamaForCausalLM(config)
examples = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))]
arguments = TrainingArguments(
    "out",
    use_cpu=on_cpu,
    ddp_backend="gloo" if on_cpu else "hccl",
    ddp_find_unused_parameters=False,
    per_device_train_batch_size=2,
    max_steps=4,
    learning_rate=0.01,
    logging_steps=1,
    save_steps=2,
    optim="adamw_torch",
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=examples)
trainer.train()
assert model.device.type == sys.argv[1]
if os.environ["RANK"] == "0":
    print("losses", *(each["loss"] for each in trainer.state.log_history if "loss" in each))
torch.distributed.destroy_process_group()
