"""Backbones from the Hugging Face hub, which is contacted only for files that are not in the local cache."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name

from clearcbm.encoders.backbone import CONFIG_FILENAME, WEIGHTS_FILENAME
from clearcbm.utils.errors import InputError, format_option
from clearcbm.utils.progress import log

HUB_PREFIX = "hf-hub:"
TAGGED_NAME_PATTERN = re.compile(r"[A-Za-z0-9][\w-]*\.[\w.-]+")  # such as resnet50.a1_in1k
MAX_TIMEOUT_SECONDS = 86_400  # a value that is set to mean "no timeout" can overflow the HTTP client's 32-bit poll
STORAGE_ERRORS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.ENOTDIR)


def fetch_snapshot(name: str) -> Path:
    """Return the directory of `name`: a timm name, or `hf-hub:owner/repository` with an optional `@revision`."""
    with _translate_hub_errors(name):
        repository, revision = _resolve_name(name)
        return _find_cached_snapshot(repository, revision) or _download_snapshot(repository, revision)


def find_snapshots(name: str, commit: str | None) -> Iterator[Path]:
    """Yield the cached snapshots of the repository of `name`, that of `commit` first. Download that one only last.

    A branch may have moved since a model was fitted. If `commit` is None, the revision in `name` is used.
    """
    with _translate_hub_errors(name):
        repository, revision = _resolve_name(name)
        preferred = _find_cached_snapshot(repository, commit or revision)
        if preferred:
            yield preferred
        yield from (snapshot for snapshot in _list_snapshots(repository) if snapshot != preferred)
        if not preferred:
            yield _download_snapshot(repository, commit or revision)


@contextmanager
def _translate_hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        if isinstance(error, OSError) and error.errno in STORAGE_ERRORS:
            raise InputError(
                f"the backbone {name!r} cannot be stored in {constants.HF_HUB_CACHE} ({error.strerror}): "
                "set HF_HUB_CACHE to a writable directory"
            ) from None
        raise InputError(
            f"the backbone {name!r} could not be downloaded ({type(error).__name__}). Check the name and the network, "
            f"or set {format_option('backbone')} to a directory with its {CONFIG_FILENAME} and {WEIGHTS_FILENAME}"
        ) from None


def _resolve_name(name: str) -> tuple[str, str | None]:
    """Return the repository of `name`, and its revision if it has one."""
    # Nearly every tagged name is a repository of timm's. Looking there first saves importing torch.
    if TAGGED_NAME_PATTERN.fullmatch(name) and _list_snapshots(f"timm/{name}"):
        return f"timm/{name}", None
    reference = name.removeprefix(HUB_PREFIX) if name.startswith(HUB_PREFIX) else _get_timm_repository(name)
    repository, _, revision = reference.partition("@")
    return repository, revision or None


def _list_snapshots(repository: str) -> list[Path]:
    """Return the cached snapshots of `repository` that have both files."""
    directory = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"), "snapshots")
    return [
        path.parent
        for path in sorted(directory.glob(f"*/{WEIGHTS_FILENAME}"))
        if _find_cached_snapshot(repository, path.parent.name)
    ]


def _get_timm_repository(name: str) -> str:
    import timm

    architecture, _, tag = name.partition(".")
    if timm.is_model(architecture) and (not tag or name in timm.list_pretrained()):
        pretrained_cfg = timm.get_pretrained_cfg(name)
        if pretrained_cfg and pretrained_cfg.hf_hub_id:
            return str(pretrained_cfg.hf_hub_id)
        raise InputError(
            f"timm has no weights for {name!r} on the hub: set {format_option('backbone')} to a directory saved by timm"
        )
    if TAGGED_NAME_PATTERN.fullmatch(name):  # weights that are newer or older than the installed timm
        return f"timm/{name}"
    raise InputError(f"the backbone {name!r} is neither a directory nor a pretrained timm model, such as resnet50")


def _find_cached_snapshot(repository: str, revision: str | None) -> Path | None:
    config = try_to_load_from_cache(repository, CONFIG_FILENAME, revision=revision)
    weights = try_to_load_from_cache(repository, WEIGHTS_FILENAME, revision=revision)
    if isinstance(config, str) and isinstance(weights, str):
        return Path(weights).parent
    return None


def _download_snapshot(repository: str, revision: str | None) -> Path:
    # The library reads its environment variable once, which may have been before clearcbm set it.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    log.warning(f"Downloading {repository} from huggingface.co. This happens once.")
    hf_hub_download(repository, CONFIG_FILENAME, revision=revision)
    return Path(hf_hub_download(repository, WEIGHTS_FILENAME, revision=revision)).parent
