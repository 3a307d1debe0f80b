"""The peer libraries, used as their documentation shows. Run as a script, it executes one peer in a new process."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from PIL import Image

EmbedFiles: TypeAlias = Callable[[Sequence[Path], int], torch.Tensor]  # from paths and a batch size to embeddings
Transform: TypeAlias = Callable[[Image.Image], torch.Tensor]


class ImageFiles(torch.utils.data.Dataset):
    def __init__(self, paths: Sequence[Path], transform: Transform) -> None:
        self.paths = paths
        self.transform = transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


def create_timm_network() -> tuple[torch.nn.Module, Transform]:
    import timm

    network = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224, num_classes=0).eval()
    return network, timm.data.create_transform(224, crop_pct=1.0, interpolation="bicubic")


def create_timm_loop() -> EmbedFiles:
    """Create a plain loop of Pillow and timm, in fp32."""
    network, transform = create_timm_network()
    return _create_batch_loop(lambda images: network(torch.stack([transform(image) for image in images])))


def create_dataloader_loop() -> EmbedFiles:
    """Create a loop that runs timm on CUDA in bf16, fed from pinned memory by a DataLoader with one worker per core."""
    network, transform = create_timm_network()
    network.cuda()

    @torch.inference_mode()
    def embed_files(paths: Sequence[Path], batch_size: int) -> torch.Tensor:
        worker_count = len(os.sched_getaffinity(0))
        dataset = ImageFiles(paths, transform)
        loader = torch.utils.data.DataLoader(dataset, batch_size, num_workers=worker_count, pin_memory=True)
        with torch.autocast("cuda", torch.bfloat16):
            return torch.cat([network(images.cuda(non_blocking=True)) for images in loader]).cpu()

    return embed_files


def create_pytorch_concepts_loop() -> EmbedFiles:
    from torch_concepts.backbone import ImageBackbone

    return _create_batch_loop(ImageBackbone("facebook/dinov2-small", device="cpu").eval())


def fit_pytorch_concepts(table: Path, embedding_batch_size: int, epochs: int = 30) -> tuple[float, float]:
    """Embed `table` once, train the library's CBM on the embeddings, and return the test top-1 and concept macro-F1."""
    import pandas as pd
    import torch_concepts as pyc
    from sklearn.metrics import f1_score
    from torch_concepts.nn import ConceptBottleneckModel

    frame = pd.read_csv(table)
    names = [*frame.columns[3:], "label"]
    codes = torch.stack([torch.tensor(pd.factorize(frame[name])[0]) for name in names], dim=1)
    paths = [table.parent / image for image in frame.image]
    inputs = create_pytorch_concepts_loop()(paths, embedding_batch_size).clone()
    is_train, is_test = (torch.tensor((frame.split == split).to_numpy()) for split in ("train", "test"))
    inputs = (inputs - inputs[is_train].mean(dim=0)) / inputs[is_train].std(dim=0)
    cardinalities = (codes.amax(dim=0) + 1).tolist()
    annotations = pyc.Annotations(labels=names, types=["categorical"] * len(names), cardinalities=cardinalities)
    model = ConceptBottleneckModel(inputs.shape[1], annotations, ["label"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)

    def compute_logits(rows: torch.Tensor) -> list[torch.Tensor]:
        logits = model(names, input=inputs[rows]).logits
        return [logits[name].tensor for name in names]

    for _ in range(epochs):
        for rows in is_train.nonzero()[torch.randperm(int(is_train.sum())), 0].split(128):
            optimizer.zero_grad()
            losses = map(torch.nn.functional.cross_entropy, compute_logits(rows), codes[rows].T)
            torch.stack(list(losses)).sum().backward()
            optimizer.step()
        scheduler.step()
    model.eval()
    *predicted_concepts, predicted_labels = (logits.argmax(dim=1) for logits in compute_logits(is_test))
    *true_concepts, true_labels = codes[is_test].T
    f1_scores = [f1_score(*pair, average="macro") for pair in zip(true_concepts, predicted_concepts, strict=True)]
    return (predicted_labels == true_labels).float().mean().item(), sum(f1_scores) / len(f1_scores)


def _create_batch_loop(embed_images: Callable[[list[Image.Image]], torch.Tensor]) -> EmbedFiles:
    @torch.inference_mode()
    def embed_files(paths: Sequence[Path], batch_size: int) -> torch.Tensor:
        batches = (paths[start : start + batch_size] for start in range(0, len(paths), batch_size))
        return torch.cat([embed_images([Image.open(path).convert("RGB") for path in batch]) for batch in batches])

    return embed_files


if __name__ == "__main__":
    if sys.argv[1] == "fit":
        Path(sys.argv[4]).write_text(" ".join(map(str, fit_pytorch_concepts(Path(sys.argv[2]), int(sys.argv[3])))))
    elif sys.argv[1] == "dataloader":
        print(create_dataloader_loop()(sorted(Path(sys.argv[2]).glob("*.jpg")), int(sys.argv[3])).shape)
    else:
        print(create_timm_loop()([Path(sys.argv[2])], 1).shape)
