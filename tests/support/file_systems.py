"""Simulations of Windows, SMB, a kill and a power failure, on Linux."""

import errno
import fcntl
import io
import os
import re
import signal
import subprocess
import sys
import traceback
from pathlib import Path

MUTATING_EVENTS = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod"}


def list_open_paths():
    return [Path(os.path.realpath(descriptor)) for descriptor in Path("/proc/self/fd").iterdir()]


def simulate_windows(monkeypatch):
    """Forbid renaming, replacing or deleting an open file or its directory, and overwriting by `os.rename`."""

    def reject_open_files(name):
        original = getattr(os, name)

        def call_unless_open(*paths, **keywords):
            if keywords.get("dir_fd") is None:
                for path in map(Path, paths):
                    if any(open_path.is_relative_to(path.resolve()) for open_path in list_open_paths()):
                        raise PermissionError(errno.EACCES, "The file is being used by another process", str(path))
            if name == "rename" and os.path.exists(paths[1]):
                raise FileExistsError(errno.EEXIST, "The file exists", str(paths[1]))
            return original(*paths, **keywords)

        monkeypatch.setattr(os, name, call_unless_open)

    for name in ("rename", "replace", "unlink"):
        reject_open_files(name)


def simulate_smb(monkeypatch):
    """Make locks mandatory: a locked file cannot be read or written through another descriptor."""
    original_open = io.open

    def open_unless_locked(file, *arguments, **keywords):
        if not isinstance(file, int) and os.path.isfile(file):
            with original_open(file, "rb") as handle:
                try:
                    fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise PermissionError(errno.EACCES, "Permission denied", str(file)) from None
        return original_open(file, *arguments, **keywords)

    monkeypatch.setattr(io, "open", open_unless_locked)
    monkeypatch.setattr("builtins.open", open_unless_locked)


def run_until_killed(function, step):
    """Run `function` in a child that gets SIGKILL before file system mutation number `step`, from 0.

    Return False if it finished before that mutation.
    """
    process_id = os.fork()
    if process_id:
        exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
        assert exit_code in (0, -signal.SIGKILL)
        return exit_code != 0

    def count_mutation(event, arguments):
        nonlocal step
        if event in MUTATING_EVENTS or (event == "open" and arguments[2] & os.O_CREAT):
            step -= 1
            if step < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(count_mutation)
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def simulate_power_failures(code, directory):
    """Run Python `code` under strace, and return the durable {name: content} of `directory` at each line it prints.

    Content is durable once its file is synced, and a creation or deletion once the directory is.
    """
    trace = directory.with_suffix(".trace")
    syscall_filter = "trace=openat,write,pwrite64,ftruncate,unlink,unlinkat,fsync,fdatasync"
    command = ["strace", "-o", trace, "-y", "-xx", "-s", "65536", "-e", syscall_filter]
    command += [sys.executable, "-c", code, directory]
    subprocess.run(command, check=True, stdout=subprocess.PIPE)

    files, durable_files, snapshots = {}, {}, []
    for line in trace.read_text().splitlines():
        call = re.match(r"(\w+)\((.*)\) += \d", line)
        if not call:
            continue
        name, arguments = call.groups()
        strings = [bytes.fromhex(text.replace("\\x", "")) for text in re.findall(r"(?:\\x\w\w)+", arguments)]
        path = Path(os.fsdecode(strings[-1 if name in ("openat", "unlinkat") else 0]))
        if name == "write" and arguments.startswith("1<") and strings[1].endswith(b"\n"):
            snapshots.append({file_name: file["durable"] for file_name, file in durable_files.items()})
        elif path == directory and name.endswith("sync"):
            durable_files = dict(files)
        elif path.parent != directory:
            continue
        elif name == "openat":
            files.setdefault(path.name, {"cached": b"", "durable": b""})
        elif name.startswith("unlink"):
            del files[path.name]
        elif name.endswith("sync"):
            files[path.name]["durable"] = files[path.name]["cached"]
        else:
            assert name == "pwrite64", f"{name} is not simulated"
            offset = int(arguments.rpartition(",")[2])
            data, cached = strings[1], files[path.name]["cached"]
            files[path.name]["cached"] = cached[:offset].ljust(offset, b"\0") + data + cached[offset + len(data) :]
    return snapshots
