"""An ordinary torch_npu training loop, whose next batch is uploaded on a side stream.

Run it with `npuloop run examples/prefetch.py`, then take out a wait, or `record_stream`.
"""

import torch
import torch_npu  # noqa: F401

STEPS, BATCH, WIDTH = 6, 4096, 512


def prefetched(batches):
    side, batches = torch.npu.Stream(), iter(batches)

    def upload():
        if batch := next(batches, None):
            with torch.npu.stream(side):
                return [each.pin_memory().to("npu", non_blocking=True) for each in batch]
        return None

    coming = upload()
    while coming:
        torch.npu.current_stream().wait_stream(side)
        for each in coming:
            each.record_stream(torch.npu.current_stream())
        batch, coming = coming, upload()
        yield batch


def train(device):
    torch.manual_seed(0)
    layers = torch.nn.Linear(WIDTH, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
    model = torch.nn.Sequential(*layers).to(device)
    batches = [(x := torch.randn(BATCH, WIDTH), x[:, :1].clone()) for _ in range(STEPS)]
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.2), []
    for x, y in prefetched(batches) if device == "npu" else batches:
        loss = torch.nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())  # .item() here would stop the host from running ahead
    return [each.item() for each in losses]


if __name__ == "__main__":
    for device in ("cpu", "npu"):
        print(device, *(f"{loss:.5f}" for loss in train(device)))
