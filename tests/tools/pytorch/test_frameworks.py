"""Real frameworks, unchanged."""

import sys

import pytest
import torch
import torch_npu  # noqa: F401

import npuloop as npu

pytestmark = [pytest.mark.npu, pytest.mark.filterwarnings("ignore")]

TRAIN = """
import sys
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

def train(folder, precision, resume=None):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes))
    rows = [{"input_ids": each, "labels": each} for each in torch.randint(32, (16, 8))]
    options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 4, precision: True}
    arguments = TrainingArguments(folder, learning_rate=1e-2, report_to=[], **options)
    before = model.lm_head.weight.detach().clone()
    Trainer(model, arguments, train_dataset=rows).train(resume_from_checkpoint=resume)
    assert model.device.type == "npu" and not torch.equal(model.lm_head.weight.cpu(), before)
    return model.lm_head.weight.cpu()

for precision in ("bf16", "fp16"):
    whole = train(precision, precision)
    assert torch.equal(whole, train("resumed", precision, f"{precision}/checkpoint-2"))
"""


@pytest.mark.slow
def test_trainer_saves_and_resumes_in_half_precision(pytester):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    command = "import sys, npuloop.tools.cli as c; sys.exit(c.main())"
    script = pytester.makepyfile(TRAIN)
    result = pytester.run(sys.executable, "-c", command, "run", script, "-o", "run.npt")
    assert result.ret == 0
    assert npu.Trace.load(pytester.path / "run.npt").findings == []


@pytest.mark.npu(values=False)
def test_accelerate_finds_a_batch_that_fits():
    memory = pytest.importorskip("accelerate.utils.memory")
    tried = []

    @memory.find_executable_batch_size(starting_batch_size=40)
    def step(batch_size):
        tried.append(batch_size)
        return (torch.zeros(batch_size, 2**28, device="npu") + 1).shape[0]

    assert step() == tried[-1]
    assert tried[-1] < 32 <= tried[-2]
