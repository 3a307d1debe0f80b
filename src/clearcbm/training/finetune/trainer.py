"""Fine-tuning: its batches, learning rate schedule, held-out loss and checkpoints."""

import hashlib
import math
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from clearcbm import __version__
from clearcbm.data.images.regions import Source
from clearcbm.data.rows import Rows
from clearcbm.data.splits import assign_folds
from clearcbm.encoders.backbone import CONFIG_FILENAME, WEIGHTS_FILENAME, BackboneSpec
from clearcbm.encoders.devices import choose_device
from clearcbm.encoders.network import Encoder, build_network
from clearcbm.encoders.preprocessing import Preprocessing
from clearcbm.encoders.torch_runtime import disable_tf32
from clearcbm.models.options import FinetuneOptions
from clearcbm.training.concepts.ridge import DesignMatrix
from clearcbm.training.finetune.distributed import DistributedContext
from clearcbm.training.finetune.model import FinetuningModel
from clearcbm.training.loop import EarlyStopping, run_training_loop
from clearcbm.utils.arrays import Array, BoolArray, IntArray, iter_slices, softmax, take_per_row
from clearcbm.utils.errors import InputError, format_option
from clearcbm.utils.files import compute_sha256, get_cache_directory, replace_atomically, write_bytes
from clearcbm.utils.parallel import get_cpu_count, map_in_threads
from clearcbm.utils.progress import log, track_progress

MAX_SHIFT_FRACTION = 0.05  # of the image size
MAX_CACHED_BYTES = 2 << 30  # of decoded pixels, in each process

EARLY_STOPPING_EPOCHS = 3  # epochs without a better held-out loss
WARMUP_FRACTION = 0.08  # of all steps
HEAD_LEARNING_RATE = 0.02
SMALL_TABLE_ROWS = 2000  # rows, below which a fifth is held out, and not a tenth
OPTIONS_EXCLUDED_FROM_RUN_KEY = (
    "confidence",
    "coverage",
    "false_alarms",
    "checklist",
    "solver",
    "skip_unreadable",
    "device",
)
CHECKPOINT_FILENAME = "checkpoint.pt"
DIGESTS_FILENAME = "finished.sha256"


class Augmentation(NamedTuple):
    """A shift, flips and a transposition for each image.

    Colour and scale are unchanged, because concepts such as 'blue veil' and 'large' depend on them.
    """

    source_indices: IntArray  # (images, 2, image_size): the source of each output row, and of each output column
    is_transposed: BoolArray

    @classmethod
    def sample_transforms(
        cls, kind: str, image_count: int, image_size: int, rng: np.random.Generator
    ) -> "Augmentation":
        """Sample transforms of `kind`, a value of the `augment` option. A shift fills the border by reflection."""
        margin = 0 if kind == "none" else round(MAX_SHIFT_FRACTION * image_size)
        padded = np.pad(np.arange(image_size), margin, "reflect")
        shifted = padded[rng.integers(2 * margin + 1, size=(image_count, 2, 1)) + np.arange(image_size)]
        is_allowed = np.array([kind == "turn", kind != "none", kind == "turn"])  # flip rows, flip columns, transpose
        is_applied = is_allowed & (rng.random((image_count, 3)) < 0.5)
        return cls(np.where(is_applied[:, :2, None], shifted[..., ::-1], shifted), is_applied[:, 2])

    def select_images(self, images: slice) -> "Augmentation":
        return Augmentation(self.source_indices[images], self.is_transposed[images])

    def transform_pixels(self, pixels: Tensor) -> Tensor:
        """Transform (images, image_size, image_size, 3) pixels, on their own device."""
        indices = torch.from_numpy(self.source_indices).to(pixels.device)
        is_transposed = torch.from_numpy(self.is_transposed).to(pixels.device)
        images = torch.arange(len(pixels), device=pixels.device)
        transformed = pixels[images[:, None, None], indices[:, 0, :, None], indices[:, 1, None, :]]
        return torch.where(is_transposed[:, None, None, None], transformed.transpose(1, 2), transformed)


class PixelLoader:
    """Decodes a table's images ahead of the training loop, and caches them for later epochs up to MAX_CACHED_BYTES."""

    def __init__(self, preprocessing: Preprocessing, sources: Sequence[Source]) -> None:
        self.decoder = preprocessing.create_decoder()
        self.sources = sources
        self._image_shape = (preprocessing.image_size, preprocessing.image_size, 3)
        self._max_cached_count = MAX_CACHED_BYTES // int(np.prod(self._image_shape))
        self._pixel_cache: dict[int, Array] = {}

    def load_batches(self, batches: Iterable[IntArray]) -> Iterator[Array]:
        """Yield the pixels of each batch of indices into `sources`. A batch may be empty."""
        return map_in_threads(self._load_batch, batches, get_cpu_count())

    def _load_batch(self, indices: IntArray) -> Array:
        images = [self._load_image(index) for index in indices.tolist()]
        return np.array(images, dtype=np.uint8).reshape(-1, *self._image_shape)

    def _load_image(self, index: int) -> Array:
        if index in self._pixel_cache:
            return self._pixel_cache[index]
        pixels = self.decoder.decode_pixels(self.sources[index])
        if len(self._pixel_cache) < self._max_cached_count:
            self._pixel_cache[index] = pixels
        return pixels


@dataclass(frozen=True)
class CheckpointStore:
    """The cache directory of one fine-tuning run. A corrupt file counts as missing, and is recomputed."""

    directory: Path

    def load_checkpoint(self) -> dict[str, Any]:
        """Return the checkpoint, or {} if it is missing or corrupt. torch does not verify its archive's checksums."""
        try:
            with zipfile.ZipFile(self.directory / CHECKPOINT_FILENAME) as archive:
                if archive.testzip():
                    return {}
        except (OSError, zipfile.BadZipFile):
            return {}
        return torch.load(self.directory / CHECKPOINT_FILENAME, map_location="cpu", weights_only=True)

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        with replace_atomically(self.directory / CHECKPOINT_FILENAME) as temporary, temporary.open("wb") as file:
            torch.save(state, file)

    def save_final_weights(self, encoder: Encoder) -> None:
        """Write the backbone directory of `encoder`, and then the digests that mark the run as finished."""
        encoder.save_files(self.directory)
        write_bytes(self.directory / DIGESTS_FILENAME, self._compute_digests())
        (self.directory / CHECKPOINT_FILENAME).unlink(missing_ok=True)

    def is_finished(self) -> bool:
        try:
            return (self.directory / DIGESTS_FILENAME).read_bytes() == self._compute_digests()
        except OSError:
            return False

    def _compute_digests(self) -> bytes:
        filenames = (CONFIG_FILENAME, WEIGHTS_FILENAME)
        return "".join(f"{compute_sha256(self.directory / name)}  {name}\n" for name in filenames).encode()


def finetune_backbone(
    rows: Rows, sources: Sequence[Source], fingerprints: IntArray, backbone: BackboneSpec, options: FinetuneOptions
) -> tuple[BackboneSpec, BoolArray]:
    """Return the fine-tuned backbone, and the mask of the `rows` held out from it. `sources` has every table row."""
    is_held_out = assign_folds(rows.groups, rows.strata, 5 if len(rows) < SMALL_TABLE_ROWS else 10, options.seed) == 0
    if not (rows.is_annotated & rows.is_labeled)[~is_held_out].any():
        raise InputError(
            "no annotated, labelled row is left for fine-tuning after the validation rows are held out: "
            f"annotate more rows, or remove {format_option('finetune', True)}"
        )
    run_key = _compute_run_key(rows, fingerprints, backbone, options)
    store = CheckpointStore(get_cache_directory() / "finetuned" / run_key)
    with DistributedContext(choose_device(options.device)) as distributed_context:
        if not distributed_context.is_true_on_all_ranks(store.is_finished()):
            trainer = _Trainer(
                rows[~is_held_out], rows[is_held_out], sources, backbone, options, distributed_context, store
            )
            with disable_tf32():
                trainer.train_epochs()
            with distributed_context.run_rank_zero_first():  # on a shared cache, the other ranks then skip the write
                if not store.is_finished():
                    store.save_final_weights(trainer.model.backbone.encoder)
    return backbone.use_finetuned_weights(store.directory), is_held_out


def _compute_run_key(rows: Rows, fingerprints: IntArray, backbone: BackboneSpec, options: FinetuneOptions) -> str:
    """Return a digest that is equal for runs that would give the same weights, so that one can resume the other."""
    settings = {name: value for name, value in vars(options).items() if name not in OPTIONS_EXCLUDED_FROM_RUN_KEY}
    digest = hashlib.sha256(repr((__version__, settings, backbone.identity, rows.schema)).encode())
    for array in (fingerprints, rows.labels, rows.annotations, rows.groups):
        digest.update(array.tobytes())
    if options.reference:
        digest.update(Path(options.reference).read_bytes())
    return digest.hexdigest()[:32]


class _Trainer:
    def __init__(
        self,
        rows: Rows,
        held_out_rows: Rows,
        sources: Sequence[Source],
        backbone: BackboneSpec,
        options: FinetuneOptions,
        distributed_context: DistributedContext,
        store: CheckpointStore,
    ) -> None:
        self.training_rows = rows
        self.held_out_rows = held_out_rows
        self.loader = PixelLoader(backbone.preprocessing, sources)
        self.backbone = backbone
        self.options = options
        self.distributed_context = distributed_context
        self.checkpoint_store = store
        self.model = FinetuningModel(
            build_network(backbone), DesignMatrix(rows, options.seed), options, distributed_context
        )
        parameter_groups: list[dict[str, Any]] = [
            {"params": self.model.list_trainable_parameters()},
            {"params": list(self.model.objective.parameters()), "lr": HEAD_LEARNING_RATE},
        ]
        self.optimizer = torch.optim.AdamW(parameter_groups, lr=options.learning_rate, weight_decay=0.01, fused=True)
        self.steps_per_epoch = math.ceil(len(rows) / options.batch_size)
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: self._compute_learning_rate_factor(step)
        )

    def _compute_learning_rate_factor(self, step: int) -> float:
        step_count = self.options.epochs * self.steps_per_epoch
        warmup_factor = (step + 1) / (WARMUP_FRACTION * step_count)
        decay_factor = (step_count - step) / ((1 - WARMUP_FRACTION) * step_count)
        return min(warmup_factor, decay_factor, 1)

    def train_epochs(self) -> None:
        """Leave the best epoch's weights in the backbone. The pretrained weights count as epoch 0."""
        early_stopping = EarlyStopping(
            self.model.backbone, self._compute_held_out_loss, EARLY_STOPPING_EPOCHS, self._finish_epoch
        )
        checkpoint = self.checkpoint_store.load_checkpoint()
        if self.distributed_context.is_true_on_all_ranks(bool(checkpoint)):
            for name, component in self._get_checkpoint_components().items():
                component.load_state_dict(checkpoint[name])
            early_stopping.losses = checkpoint["losses"]
            early_stopping.best_state = checkpoint["best"]
            log.info(f"Resuming after epoch {len(early_stopping.losses) - 1}.")
        run_training_loop(
            self.optimizer,
            self.lr_scheduler,
            self._iter_epoch_batches,
            self._compute_gradients,
            self.options.epochs,
            early_stopping,
        )

    def _get_checkpoint_components(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.lr_scheduler}

    def _finish_epoch(self, early_stopping: EarlyStopping) -> None:
        """Raise InputError if the run diverged. Otherwise save a checkpoint and log the loss, on rank 0."""
        losses = early_stopping.losses
        if not math.isfinite(losses[-1]):
            raise InputError(
                f"fine-tuning diverged (held-out loss {losses[-1]}): lower {format_option('learning_rate')}"
            )
        if self.distributed_context.rank == 0:
            states = {name: component.state_dict() for name, component in self._get_checkpoint_components().items()}
            self.checkpoint_store.save_checkpoint({"losses": losses, "best": early_stopping.best_state, **states})
            log.info(f"Epoch {len(losses) - 1} of {self.options.epochs}: held-out loss {losses[-1]:.4f}")

    def _iter_epoch_batches(self, epoch: int) -> Iterator[tuple[IntArray, Tensor]]:
        """Yield each batch of `epoch` with this rank's shard of its augmented images."""
        self.model.objective.update_weights(self.model.latest_scores.cpu().numpy())
        rng = np.random.default_rng([self.options.seed, epoch])
        batches = np.array_split(rng.permutation(len(self.training_rows)), self.steps_per_epoch)
        loaded_batches = self._load_batches(self.training_rows, batches)
        for batch, images in track_progress(loaded_batches, f"Epoch {epoch}", len(batches), "step"):
            # Drawn for the whole batch, so that the result does not depend on the number of processes.
            augmentation = Augmentation.sample_transforms(
                self.options.augment, len(batch), self.backbone.image_size, rng
            )
            shard = self.distributed_context.get_local_slice(len(batch))
            yield batch, augmentation.select_images(shard).transform_pixels(images)

    def _compute_gradients(self, batch: tuple[IntArray, Tensor]) -> None:
        indices, images = batch
        self.model.compute_gradients(images, indices)
        torch.nn.utils.clip_grad_norm_(self.model.list_trainable_parameters(), 1.0)

    def _compute_held_out_loss(self) -> float:
        """Return the log loss of the concepts plus that of the auxiliary classifier, on the held-out rows."""
        rows = self.held_out_rows
        batches = [np.arange(len(rows))[block] for block in iter_slices(len(rows), self.options.batch_size)]
        with torch.no_grad():
            outputs = [self.model(images, len(batch)) for batch, images in self._load_batches(rows, batches)]
        concept_logits, class_logits = np.split(torch.cat(outputs).cpu().numpy(), [rows.schema.score_count], axis=1)
        scores = rows.schema.apply_activation(concept_logits)
        concept_losses = rows.schema.compute_losses(scores, rows.targets) * rows.annotation_mask
        concept_loss = concept_losses.sum() / max(rows.is_annotated.sum(), 1)
        class_losses = -np.log(take_per_row(softmax(class_logits), rows.labels))[rows.is_labeled]
        class_loss = class_losses.sum() / max(len(class_losses), 1)
        return float(concept_loss + self.model.class_weight * class_loss)

    def _load_batches(self, rows: Rows, batches: Sequence[IntArray]) -> Iterator[tuple[IntArray, Tensor]]:
        """Yield each batch with this rank's shard of its images, on the device."""
        shards = (rows.table_indices[batch[self.distributed_context.get_local_slice(len(batch))]] for batch in batches)
        for batch, pixels in zip(batches, self.loader.load_batches(shards), strict=True):
            yield batch, torch.from_numpy(pixels).to(self.distributed_context.device)
