"""Saves one batch's gradients. test_finetune runs it alone and under torchrun."""

import sys

import numpy as np
import torch

import clearcbm as cc
from clearcbm.data.splits import TRAIN
from clearcbm.encoders.devices import choose_device
from clearcbm.encoders.network import build_network
from clearcbm.models.options import FitOptions
from clearcbm.training.concepts.ridge import DesignMatrix
from clearcbm.training.finetune.distributed import DistributedContext
from clearcbm.training.finetune.model import FinetuningModel
from clearcbm.training.preparation import prepare_dataset

table, backbone, output_path = sys.argv[1:]
options = FitOptions(
    backbone=backbone, concept_training="sant", structure_weight=20, precision="fp32", finetune_blocks=2
)
torch.set_num_threads(1)
embedded = prepare_dataset(cc.read_table(table), options)
batch = np.arange(11)
with DistributedContext(choose_device("auto")) as distributed_context:
    model = FinetuningModel(
        build_network(embedded.backbone),
        DesignMatrix(embedded.select_rows(TRAIN)),
        options,
        distributed_context,
    )
    rows = embedded.plan.get_indices(TRAIN)[batch[distributed_context.get_local_slice(len(batch))]]
    pixels = np.stack(
        [embedded.backbone.preprocessing.create_decoder().decode_pixels(embedded.dataset.paths[row]) for row in rows]
    )
    model.compute_gradients(torch.from_numpy(pixels).to(distributed_context.device), batch)
if distributed_context.rank == 0:
    np.save(output_path, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).cpu())
