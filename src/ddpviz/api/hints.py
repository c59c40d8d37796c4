"""What to run instead, where a program failed or left DDP out because of how it was started."""

import re
import textwrap
from dataclasses import replace
from pathlib import Path

from ddpviz.api.failure import users_line
from ddpviz.api.program import Program
from ddpviz.launch.caller.traces import Finished
from ddpviz.launch.protocol import Command, Script, ScriptError
from ddpviz.trace import RankTrace, Trace
from ddpviz.trace.events import Wrap
from ddpviz.trace.fixes import NEW_FLAG, OLD_FLAG

_NO_CUDA = re.compile(
    r"not compiled with CUDA|No CUDA GPUs|no NVIDIA driver|CUDA driver|only supported with GPUs"
    r"|have NCCL built in|_cuda_\w+'|deserialize object on a CUDA device|from the 'CUDA' backend"
    r"|not linked with support for cuda|Cannot access accelerator|Cannot initialize CUDA|Cannot get CUDA generator"
    r"|requires at least one CUDA device|only work with single-device/multiple-device GPU modules"
    r"|type torch\.cuda\.\w+ not available|does not match the current compilation's accelerator"
    r"|number of accelerators available: 0|No supported gpu backend found|CUDAAccelerator` can not run"
)
_TOO_FEW_GPUS = re.compile(
    r"invalid device ordinal|Invalid device id|Duplicate GPU detected|But your machine only has"
    r"|but torch\.cuda\.device_count\(\) is|device_id \S+ is out of range"
)
_APPLES_GPU = re.compile(
    r"not supported on the MPS accelerator|c10d::\S+ is not currently implemented for the MPS"
)
_ABOUT_GPUS = re.compile(r"cuda|gpu|nccl|ZeroDivisionError", re.I)
_ABOUT_HOW_MANY = re.compile(r"\bgpus?\b|device_count", re.I)
_GPU_CODE = re.compile(
    r"No module named '(apex|amp_C|flash_attn\w*|xformers|deepspeed|bitsandbytes|cupy|triton|transformer_engine"
    r"|\w*cuda\w*)\b|CUDA_HOME|must be a CUDA tensor|is_cuda\(\)|cannot be accessed from Triton|active drivers"
    r"|not implemented on the CPU|[Nn]ot compiled with GPU|with arguments from the 'CPU' backend|FSDP needs"
    r"|dummy base class|libcuda|CUDA error|cudaError"
)


def add_hint(seen: Finished, program: Program, subcommand: str) -> None:
    """Adds a remark to the trace. Where it is certain that the program cannot run so, raises ScriptError."""
    trace, missed_a_gpu = seen.trace, seen.asked_for_gpu and not seen.has_gpu
    note_arguments(trace, program)
    trace.remarks += remarks_on_flag(trace)
    failed = trace.failed if trace.outcome == "error" else None
    said = f"{failed.error_type}: {failed.error}" if failed else ""
    if failed and program.emulate_gpus and (_NO_CUDA.search(said) or _GPU_CODE.search(said)):
        raise ScriptError(
            "The program runs code that only a real GPU can run, such as a custom kernel, apex, flash attention "
            f"or a CUDA graph, so switch that part off or use a computer with a GPU.\n{_evidence(failed)}"
        )
    source = _main_source(program)
    better = program
    if not program.slurm and ("SLURM_" in said or ("SLURM_PROCID" in source and not _reads_rank(source))):
        better = replace(better, slurm=True)
    if failed and not program.emulate_gpus and (lack := _lack_of_gpus(said, seen.has_gpu)):
        raise ScriptError(
            f"{lack}\n{_evidence(failed)}\n"
            f"To run it on the CPU as it is:\n    {replace(better, emulate_gpus=True).command_line(subcommand)}"
        )
    if failed:
        last_words = f"{said} {(failed.traceback or '')[-500:]}"
        needs_gpus = missed_a_gpu and bool(_ABOUT_GPUS.search(last_words))
        if program.emulate_gpus and _ABOUT_HOW_MANY.search(said):
            trace.remarks.append(
                f"The program was shown {program.world_size} GPUs. --nproc-per-node sets that number."
            )
        if not needs_gpus and "SLURM_" not in said:
            return
    elif trace.outcome == "ok" and trace.recorded and not has_wrapper(trace):
        needs_gpus = missed_a_gpu
    else:
        return
    reasons = ["asked for a GPU and found none"] * needs_gpus + ["reads SLURM's variables"] * (
        better != program
    )
    better = replace(better, emulate_gpus=program.emulate_gpus or needs_gpus)
    if (
        isinstance(program.work, Script)
        and not failed
        and _takes_local_rank(source)
        and better.slurm == program.slurm
    ):
        reasons.append("takes its rank from --local-rank")
        better = replace(better, work=_under_the_old_launcher(program.work, program.world_size))
    if reasons:
        trace.remarks.append(
            f"The program {', and '.join(reasons)}. Run this instead:\n    {better.command_line(subcommand)}"
        )


def _lack_of_gpus(said: str, has_gpu: bool) -> str:
    """Words an error that emulated GPUs would cure. For any other it gives ""."""
    if _APPLES_GPU.search(said):
        return "The program chose this Mac's GPU, on which DDP does not run."
    if not has_gpu and _NO_CUDA.search(said):
        return "The program needs CUDA, and torch finds no CUDA device here."
    return "The program needs more GPUs than this computer has." if _TOO_FEW_GPUS.search(said) else ""


def remarks_on_flag(trace: Trace) -> list[str]:
    """The installed torch takes the new flag even while it emulates releases that do not."""
    wraps = (event for rank in trace.ranks for event in rank.events if isinstance(event, Wrap))
    if trace.buffer_sync == "bump" and any(wrap.sync_flag == NEW_FLAG for wrap in wraps):
        return [
            f"The program passes `{NEW_FLAG}` to DDP. This torch takes it, but on the releases that the run "
            f"emulates it is a TypeError. For those, write `{OLD_FLAG}=False`."
        ]
    return []


def note_arguments(trace: Trace, program: Program) -> None:
    """Tell the trace which words to take out of its errors when it is saved."""
    work = program.work
    trace.arguments = list(work.words[1:] if isinstance(work, Command) else work.args)


def has_wrapper(trace: Trace) -> bool:
    return any(isinstance(event, Wrap) for rank in trace.ranks for event in rank.events)


def _evidence(failed: RankTrace) -> str:
    first_line = (failed.error or "").strip().partition("\n")[0]
    return textwrap.indent(
        f"{users_line(failed)}\n{failed.error_type or 'Error'}: {first_line}".strip(), "  "
    )


def _main_source(program: Program) -> str:
    """The script's text. It is used only to suggest a command, and never for a finding."""
    words = program.work.words if isinstance(program.work, Command) else [program.work.path]
    for word in words:
        if word.endswith(".py") and Path(word).is_file():
            return Path(word).read_text(encoding="utf-8", errors="replace")
    return ""


def _reads_rank(source: str) -> bool:
    return bool(re.search(r"""["'](LOCAL_)?RANK["'](?!\] *=[^=])""", source))


def _takes_local_rank(source: str) -> bool:
    return bool(re.search(r"--local[-_]rank", source)) and not _reads_rank(source)


def _under_the_old_launcher(script: Script, world_size: int) -> Command:
    launcher = ["python", "-m", "torch.distributed.launch", "--nproc-per-node", str(world_size)]
    return Command([*launcher, script.path, *script.args])
